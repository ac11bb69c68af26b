"""Tests how the agent saves logs, with the real core and a scripted API server."""

import asyncio
from contextlib import aclosing, asynccontextmanager

import pytest

from hyperfed.kube import KubeError
from hyperfed.logs import SAVED_BYTES
from hyperfed.v1.inquiry_pb2 import AwaitLogsQuestion, SavedLog, SavedLogsQuestion
from hyperfed_agent.queries import log_tails, saved_logs
from hyperfed_agent.queries.saved_logs import LogSaver
from tests.agent.test_logs import T2, started

LINE = T2 + b" loss\n"


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    for name in ("_PAUSE", "_URGENT_PAUSE", "_BATCH_SECONDS", "_LOOK_SECONDS"):
        monkeypatch.setattr(saved_logs, name, 0)
    monkeypatch.setattr(saved_logs, "_BYTES_PER_SECOND", 1 << 60)


class Server:
    """A followed log gets `last` once `ended` is set. No answer begins before `reachable` is."""

    def __init__(self, text=LINE, last=b""):
        self.text, self.last, self.asked, self.error = text, last, [], None
        self.ended, self.reachable = asyncio.Event(), asyncio.Event()
        self.reachable.set()

    @asynccontextmanager
    async def stream(self, path, params):
        async def chunks():
            for at in range(0, len(self.text), 1 << 16):
                yield self.text[at : at + (1 << 16)]
            if "follow" in params:
                await self.ended.wait()
                yield self.last

        self.asked.append(path.split("/")[-2])
        await self.reachable.wait()
        if self.error:
            raise self.error
        yield chunks()


@asynccontextmanager
async def saving(server, pods=1):
    bench, work = started(pods)
    saver = LogSaver(bench.core, server)
    task = asyncio.create_task(saver.run())

    def end(index, code=0):
        status = {
            "containerStatuses": [{"name": "main", "state": {"terminated": {"exitCode": code}}}]
        }
        name = bench.pod(work, index, "Failed" if code else "Succeeded", status=status).name
        pods = bench.core.view_of(work.key).pods
        saver.pod_changed(None, pod := next(pod for pod in pods if pod.name == name))
        return pod

    try:
        yield saver, work.key, end
    finally:
        task.cancel()


async def take(saver, count=1, receipt=""):
    logs = []
    while len(logs) < count:
        async with aclosing(saver.answer(SavedLogsQuestion(receipt=receipt))) as answers:
            answer = (await anext(answers)).saved_logs
        logs, receipt = [*logs, *answer.logs], answer.receipt
    return logs, receipt


async def is_stuck(work):
    task = asyncio.ensure_future(work)
    for _ in range(50):
        await asyncio.sleep(0)
    return task.cancel()


async def test_a_deletion_waits_only_for_the_stream_and_the_log_stays_until_it_is_stored():
    async with saving(server := Server(last=T2 + b" checkpoint saved\n")) as (saver, attempt, _):
        server.reachable.clear()
        assert await is_stuck(saver.before_deleting(attempt))
        server.reachable.set()
        await saver.before_deleting(attempt)
        server.ended.set()
        [saved], _ = await take(saver)
        assert (saved.lines.text, saved.cut, len(server.asked)) == (LINE + server.last, False, 1)

        question = AwaitLogsQuestion(uid=attempt.workload_uid)
        assert await is_stuck(anext(saver.await_stored(question)))
        again, receipt = await take(saver, receipt="of an answer that was lost")
        assert again == [saved]
        assert await is_stuck(take(saver, receipt=receipt))
        assert not await is_stuck(anext(saver.await_stored(question)))


async def test_of_a_large_gang_the_first_pod_and_the_failed_ones_are_saved_however_late():
    async with saving(server := Server(LINE * 4000), pods=100) as (saver, _, end):
        for index in reversed(range(100)):
            end(index, code=index == 7)
        logs, _ = await take(saver, 66)
    ranks = {saved.lines.pod: (saved.rank, saved.cut, saved.pods) for saved in logs}
    assert ranks.pop("j-worker-0") == (SavedLog.RANK_FIRST, False, 100)
    assert ranks.pop("j-worker-7") == (SavedLog.RANK_FAILED, False, 100)
    assert (set(ranks.values()), len(server.asked)) == ({(SavedLog.RANK_OTHER, True, 100)}, 66)
    assert sum(len(saved.lines.text) for saved in logs if saved.cut) <= 8 << 20


async def test_the_end_of_an_endless_line_is_saved_with_its_time():
    async with saving(Server(T2 + b" " + b"9%\r" * SAVED_BYTES + b"100%\n" + LINE)) as (
        saver,
        _,
        end,
    ):
        end(0)
        [saved], _ = await take(saver)
    assert (saved.cut, len(saved.lines.text)) == (True, SAVED_BYTES)
    assert saved.lines.text.startswith(T2 + b" ")
    assert saved.lines.text.endswith(b"\r100%\n" + LINE)


async def test_a_silent_node_holds_up_one_deletion_and_is_then_left_alone(monkeypatch):
    monkeypatch.setattr(log_tails, "OVERDUE_SECONDS", 0)
    async with saving(server := Server(), pods=20) as (saver, attempt, _):
        server.reachable.clear()
        await saver.before_deleting(attempt)
        server.error = KubeError(500, "", "dial tcp: i/o timeout")
        server.reachable.set()
        logs, _ = await take(saver, 20)
    assert ({saved.trouble for saved in logs}, len(server.asked)) == ({server.error.message}, 4)


async def test_while_the_hub_is_away_memory_is_bounded_and_ended_pods_wait(monkeypatch):
    for module in (log_tails, saved_logs):
        monkeypatch.setattr(module, "MOST_HELD_BYTES", 300_000)
    async with saving(server := Server(LINE * 2000), pods=8) as (saver, _, end):
        for index in range(8):
            end(index)
        assert await is_stuck(asyncio.Future())
        assert len(server.asked) < 5
        logs, _ = await take(saver, 8)
    assert [saved.lines.text for saved in logs] == [server.text] * 8


async def test_the_log_of_a_deleted_pod_is_not_taken_from_its_successor():
    async with saving(server := Server()) as (saver, _, end):
        saver.pod_changed(end(0), None)
        [saved], _ = await take(saver)
    assert (saved.trouble, server.asked) == ("its pod was deleted before it could be read", [])


async def test_nothing_is_read_for_a_hub_that_saves_no_logs():
    async with saving(server := Server()) as (saver, attempt, end):
        assert not [part async for part in saver.answer(SavedLogsQuestion(declined=True))]
        end(0)
        await saver.before_deleting(attempt)
    assert not server.asked
