"""Tests which logs the hub takes from an agent, and which of them it keeps."""

from types import SimpleNamespace

import pytest

from hyperfed.arrays.tasks import TaskId
from hyperfed.errors import NotFoundError
from hyperfed.v1.gateway_pb2 import AnswerRequest
from hyperfed.v1.inquiry_pb2 import SavedLog
from hyperfed.v1.logs_pb2 import LogsRequest
from hyperfed_services.gateway.saved_logs import _taken
from hyperfed_services.logs.saved import SavedReading
from hyperfed_services.saved_logs.collector import GRACE_SECONDS, LogCollector
from hyperfed_services.saved_logs.entries import (
    ARRAY_BYTES,
    JOB_BYTES,
    LEAST_BYTES,
    Entry,
    Usage,
    evicted,
    surplus,
)
from tests.e2e.builders import tuned
from tests.services.bundles.test_s3 import URL, endpoint  # noqa: F401
from tests.services.objects import job
from tests.services.virtual_hubs import VirtualHubs, apply
from tests.support import until

FAILED, FIRST, OTHER = SavedLog.RANK_FAILED, SavedLog.RANK_FIRST, SavedLog.RANK_OTHER


def entry(end, rank, run=0):
    return Entry(run, 0, "c", 1, "p", "u", "main", 1, rank, end)


def saved(pod, text=b"loss", second=1, uid=None, **fields):
    line = b"2030-01-01T00:00:%02dZ %s\n" % (second, text)
    lines = {"pod": pod, "container": "main", "source": f"{uid or pod}/main", "text": line}
    return SavedLog(lines=lines, default_container=True, **fields)


def test_a_job_keeps_its_latest_logs_and_then_failed_and_first_pods():
    ranks = {0: FAILED} | dict.fromkeys(range(1, 100, 2), FIRST)
    sizes = {entry(end, ranks.get(end, OTHER)): 1 << 20 for end in range(200)}
    kept = sorted(each.end for each in sizes.keys() - surplus(sizes))
    assert len(kept) == JOB_BYTES >> 20
    assert kept == [0, *range(39, 100, 2), *range(168, 200)]


def test_an_array_of_tiny_logs_is_limited_by_their_number():
    sizes = {entry(end, FIRST if end else FAILED, run=1): 10 for end in range(20_000)}
    kept = sizes.keys() - surplus(sizes)
    assert (len(kept), entry(0, FAILED, run=1) in kept) == (ARRAY_BYTES // LEAST_BYTES, True)


def test_the_namespace_that_has_the_most_loses_its_oldest_jobs():
    usages = [Usage(0, "ancient", "quiet", 3), *(Usage(n, f"j{n}", "loud", 2) for n in range(1, 6))]
    assert (evicted(usages, 13), evicted(usages, 8)) == ([], ["j1", "j2", "j3"])
    assert len(evicted(usages, 0)) == 6


def test_a_name_from_an_agent_stays_in_its_folder_and_reads_back():
    odd = Entry.of(saved("../x_y/" * 99, origin={"child": "C" * 300}), 0)
    _, _, name = odd.path("uid").split("/")
    assert (Entry.read(name), Entry.read(f"{name}.1f.part")) == (odd, None)
    assert len(name) < 240


async def test_files_go_with_their_job_or_for_the_quota_and_an_altered_one_is_refused(tmp_path):
    virtual = VirtualHubs(tmp_path)
    async with virtual.start() as hub:
        store, root = hub.saved_logs, tmp_path / "hub" / "bundles"
        old, new = (each.uid for each in await apply(hub, job("old"), job("new")))
        logs = {old: saved("a"), new: saved("b", second=2), "deleted": saved("c")}
        await store.write([(uid, Entry.of(log, 0), log) for uid, log in logs.items()])

        async def left(limit, collector=None):
            await (collector or LogCollector(store, hub.listers, limit, virtual.clock)).sweep()
            return {folder.name for folder in (root / "logs").iterdir()}

        patient = LogCollector(store, hub.listers, 1 << 30, virtual.clock)
        assert await left(0, patient) == logs.keys()
        patient._unowned["deleted"] -= GRACE_SECONDS
        assert await left(0, patient) == {old, new}
        assert await left(LEAST_BYTES) == {new}

        [own] = await store.entries(new)
        assert await store.read(new, own) == logs[new]
        (root / own.path(new)).rename(root / (other := own._replace(attempt=9)).path(new))
        with pytest.raises(NotFoundError, match="damaged"):
            await store.read(new, other)


@pytest.mark.long
async def test_a_bucket_keeps_them_apart_from_its_bundles(tmp_path, endpoint):  # noqa: F811
    virtual = VirtualHubs(tmp_path)
    async with virtual.start(bundle_store=URL, bundle_endpoint=endpoint) as hub:
        store, logs = hub.saved_logs, {"one": saved("a"), "one-more": saved("b")}
        await store.write([(uid, Entry.of(log, 0), log) for uid, log in logs.items()])
        [own] = await store.entries("one")
        assert (await store.read("one", own), await hub.bundles.file_sizes()) == (logs["one"], {})
        await store.delete("one")
        assert (await store.usage()).keys() == {"one-more"}


async def test_the_log_of_a_removed_task_is_kept_under_its_array(tmp_path):
    async with VirtualHubs(tmp_path).start() as hub:
        [array] = await apply(hub, tuned(job("sweep"), array="0-9", suspend="true"))
        task = TaskId("sweep", array.uid, 1, 7)

        def taken(uid):
            log = saved("p", id={"workload_uid": uid}, origin={"child": "c"}, array_task=task.mark)
            return _taken(hub.saved_logs, hub.listers, "west", log)

        owner, own, log = taken(task.uid)
        assert (owner, own.run, own.number, log.origin.cluster) == (array.uid, 1, 7, "west")
        assert taken("another job's") is None


def test_only_sound_logs_of_its_own_attempts_are_taken_from_an_agent(hub, client, member):
    west = member("west").connect(questions=("saved_logs",)).ready()
    question = west.questions.get(timeout=30)
    [stored] = client.apply(job(children=1, pods=2))
    client.wait(stored, condition="Running", timeout=30)
    id_ = west.full_report()[-1].children[0].id
    task = TaskId("llm", id_.workload_uid, 1, 0)
    logs = [
        saved("kept", b"replaced", uid="before", id=id_, pods=9),
        saved("kept", second=2, id=id_, pods=9),
        saved("silent", id=id_, pods=9, trouble="its node gave no answer"),
        saved(
            "of-no-attempt", id={"workload_uid": id_.workload_uid, "child": id_.child, "attempt": 2}
        ),
        saved("of-no-job", id={"workload_uid": "none"}, origin={"child": "c"}),
        saved(
            "of-no-array",
            id={"workload_uid": task.uid},
            origin={"child": "c"},
            array_task=task.mark,
        ),
        saved("too-long", b"x" * (2 << 20), id=id_),
        saved("too-many-lines", b"\n" * 20_000, id=id_),
    ]
    logs[2].lines.text = b""
    answer = AnswerRequest(answer={"saved_logs": {"logs": logs, "receipt": "r"}})
    west.answer([AnswerRequest(question_id=question.id), answer, AnswerRequest(end={})])
    assert west.questions.get(timeout=30).saved_logs.receipt == "r"
    client.suspend(stored)
    until(lambda: client.get(stored).status.phase == "Suspended")
    batches = list(client.log_batches(stored))
    assert [(n.source.pod, n.text) for each in batches for n in each.lines] == [("kept", "loss")]
    assert [each.note for each in batches if each.note] == [
        "pod silent: its log wasn't saved: its node gave no answer",
        "llm-trainer-0: the logs of 2 of 9 pods are saved",
    ]
    assert [line.text for line in client.logs(stored, attempt=1)] == ["replaced", "loss"]


@pytest.mark.parametrize("container", ["main", "long-" * 12 + "x"])
def test_a_reader_knows_what_it_has_had_of_a_container_of_any_name(container):
    log = saved("p", origin={"child": "c"})
    log.lines.container, log.lines.source = container, f"p/{container}"
    own, scope = Entry.of(log, 0), SimpleNamespace(runs=list)

    def reading(positions):
        return SavedReading(None, None, scope, LogsRequest(), positions, None)

    fresh, resumed = reading({}), reading({log.lines.source: "2030-01-01T00:00:01Z 1"})
    assert (fresh._is_wanted(own, {"p": "p"}), resumed._is_wanted(own, {"p": "p"})) == (True, False)
    fresh.note_failed(log.lines.source)
    assert not fresh._is_wanted(own, {"p": "p"})
    resumed._listed["job"] = {("c", 0): [own]}
    assert resumed.sources("job", log.origin) == {log.lines.source}
