"""Tests reading pods' logs, with the real core and a scripted API server."""

import asyncio
import random
from contextlib import aclosing, asynccontextmanager

import pytest

from hyperfed.kube import KubeError
from hyperfed.logs.lines import LONGEST_LINE, Lines
from hyperfed.v1.inquiry_pb2 import FailuresQuestion, LogsQuestion
from hyperfed_agent.queries import logs
from hyperfed_agent.queries.failures import KEPT_BYTES, FailureLog, last_lines
from tests.agent.bench import Bench
from tests.agent.objects import CREATE, Work
from tests.sdk.test_excerpts import FIRST, torchrun_end

T1, T2 = b"2030-01-01T02:00:00.5+02:00", b"2030-01-01T00:00:00.600000001Z"
LOG = b"%s a\n%s b\n%s \n%s c\n%s d\n" % (T1, T1, T1, T2, T2)


def test_resuming_after_any_byte_repeats_and_loses_nothing():
    for cut in range(len(LOG) + 1):
        before = Lines()
        text = before.feed(LOG[:cut])
        after = Lines(before.position)
        assert text + after.feed(LOG) == LOG
        assert after.since == "2030-01-01T00:00:00Z"


def test_a_long_line_comes_in_whole_characters_however_it_arrives():
    printed, rng = "€" * LONGEST_LINE, random.Random(1)
    log, lines, text = b"%s %s" % (T2, printed.encode()), Lines(), b""
    expected = lines.feed(log) + lines.finish()
    lines = Lines()
    while log:
        size = rng.randint(1, 9000)
        text, log = text + lines.feed(log[:size]), log[size:]
    assert text + lines.finish() == expected
    pieces = [line.removeprefix(T2 + b" ").decode() for line in expected.splitlines()]
    assert (len(pieces), "".join(pieces)) == (4, printed)


@pytest.mark.parametrize("position", ["x", "9999-99-99T 1", "0001-01-01T00:00:00+09:00 z", "é ²"])
def test_a_position_that_makes_no_sense_starts_from_the_beginning(position):
    assert Lines(position).feed(LOG) == LOG


@pytest.mark.parametrize("width", [100, 15_000])
def test_kept_lines_are_the_last_and_each_has_its_time(width):
    kept = last_lines(b"%s %s\n" % (T2, b"x" * width) * 99 + b"%s %send" % (T2, b"y" * width))
    assert KEPT_BYTES - 200 < len(kept) <= KEPT_BYTES
    assert kept.endswith(b"yend\n")
    assert all(line.startswith(T2 + b" ") for line in kept.splitlines())


class Server:
    """Gives each request the next of `replies`."""

    def __init__(self, *replies):
        self.replies, self.asked = list(replies), []
        self.open = asyncio.Event()
        self.open.set()

    async def tail(self, path, params):
        self.asked.append(params)
        await self.open.wait()
        reply = self.replies.pop(0) if self.replies else b""
        if isinstance(reply, KubeError):
            raise reply
        return reply

    @asynccontextmanager
    async def stream(self, path, params):
        async def chunks(body):
            yield body

        yield chunks(await self.tail(path, params))


def started(pods=1, **container):
    bench, work = Bench(), Work()
    bench.orders(work.order(CREATE), full=True)
    status = {"containerStatuses": [{"name": "main", "state": {"running": {}}} | container]}
    for index in range(pods):
        bench.pod(work, index, status=status)
    return bench, work


async def test_a_stream_that_breaks_is_opened_again_where_it_was(monkeypatch):
    monkeypatch.setattr(logs, "_REOPEN_SECONDS", 0)
    bench, work = started()
    server = Server(LOG[: LOG.index(b"b\n") + 2], KubeError(500, "", "the kubelet is away"), LOG)
    question = LogsQuestion(id=work.key.to_proto(), choice={"follow": True, "tail": 9})
    text, notes = b"", []
    async with aclosing(logs.LogAnswers(bench.core, server).answer(question)) as answers:
        while not text.endswith(b"d\n"):
            part = (await anext(answers)).logs
            text, notes = text + part.lines.text, notes + [part.note] * bool(part.note)
    assert text == LOG
    assert [note.rpartition(": ")[2] for note in notes] == ["the kubelet is away"]
    assert ["tailLines" in params for params in server.asked[:3]] == [True, False, False]


def failing(server, pods=1):
    bench, work = started(pods, state={"terminated": {"exitCode": 9, "message": "last\nwords"}})
    failures = FailureLog(bench.core, server)
    for pod in bench.core.view_of(work.key).pods * 2:
        failures.pod_changed(pod)
    return failures


async def test_a_deletion_waits_for_the_last_lines_of_the_first_few_failures():
    server = Server(LOG)
    server.open.clear()
    failures = failing(server, pods=6)
    await failures.settle("elsewhere")
    deletion = asyncio.create_task(failures.settle("default"))
    assert not (await asyncio.wait([deletion], timeout=0.01))[0]
    server.open.set()
    await deletion
    assert len(server.asked) == 4
    async with aclosing(failures.answer(FailuresQuestion())) as answers:
        assert (await anext(answers)).failure.failure.lines.text == LOG


async def test_of_a_pod_that_has_gone_the_termination_message_is_kept():
    failures = failing(Server(KubeError(404, "NotFound", "no such pod")))
    async with aclosing(failures.answer(FailuresQuestion())) as answers:
        failure = (await anext(answers)).failure.failure
    assert (failure.exit_code, failure.lines.text.split()[1::2]) == (9, [b"last", b"words"])


@pytest.mark.parametrize("ranks", [1, 8, 16])
def test_torchruns_report_is_kept_only_if_it_pushes_nothing_out(ranks):
    log = b"".join(b"%s %s\n" % (T2, line.encode()) for line in (*FIRST, *torchrun_end(ranks)))
    kept = last_lines(log)
    assert (b"ValueError: boom" in kept, kept == log) == (True, ranks == 1)
