"""Calls that come together share etcd's work, and each still gets its own answer."""

import asyncio

import orjson
import pytest

from hyperfed import InvalidError, UnavailableError, manifests
from hyperfed_services.access.audit import AuditLog
from hyperfed_services.access.roles import Caller, acting
from hyperfed_services.api import group_commit
from hyperfed_services.api.writer import ObjectWriter
from hyperfed_services.runtime.clock import SYSTEM_CLOCK
from hyperfed_services.store import format as fmt
from hyperfed_services.store.etcd import Txn
from tests.sdk.manifests.builders import vcjob, with_metadata
from tests.services.objects import job
from tests.services.roaming import quorum  # noqa: F401
from tests.services.store.test_leadership import store  # noqa: F401

# ruff: noqa: F811


def apply_together(writers, *objects):
    calls = (
        writers[n % len(writers)].apply([manifests.check(o)[0]]) for n, o in enumerate(objects)
    )
    return asyncio.gather(*calls, return_exceptions=True)


@pytest.mark.parametrize(("jobs", "writes"), [(16, 1), (150, 3)])
async def test_new_jobs_share_transactions(store, jobs, writes):
    before = await store.etcd.revision()
    results = await apply_together(
        [ObjectWriter(store, None, SYSTEM_CLOCK)], *(job(f"j{n}") for n in range(jobs))
    )
    assert await store.etcd.revision() == before + writes
    assert [change.new.name[1] for [change] in results] == [f"j{n}" for n in range(jobs)]
    for [change] in results:
        assert store.listers.workloads[change.new.uid].revision == change.new.revision


async def test_callers_that_come_again_and_again_fall_into_step(store, monkeypatch):
    for name in ("_GAP_SECONDS", "_LONGEST_GAP_SECONDS"):
        monkeypatch.setattr(group_commit, name, 600)
    writer, before = ObjectWriter(store, None, SYSTEM_CLOCK), await store.etcd.revision()

    async def caller(number):
        for turn in range(3):
            await writer.apply([manifests.check(job(f"j{number}-{turn}"))[0]])
            for _ in range(number):
                await store.etcd.revision()

    await asyncio.gather(*map(caller, range(4)))
    assert await store.etcd.revision() == before + 3


@pytest.mark.parametrize("hubs", [1, 2])
async def test_calls_that_collide_are_answered_as_if_in_turn(store, hubs):
    namesake = with_metadata(vcjob(), name="llm-trainer-0")
    writers = [ObjectWriter(store, None, SYSTEM_CLOCK) for _ in range(hubs)]
    *rivals, [first], [second] = await apply_together(
        writers, job("llm"), namesake, job("twice"), job("twice")
    )
    [refusal] = [result for result in rivals if isinstance(result, InvalidError)]
    assert "already belongs to" in str(refusal)
    assert first.new.uid == second.new.uid
    assert sorted([first.writes, second.writes]) == [False, True]
    assert len(store.listers.workloads) == 2


async def test_each_job_of_a_group_is_audited_under_its_own_caller(store, tmp_path):
    audit, writer = (
        AuditLog(tmp_path / "log", store, SYSTEM_CLOCK),
        ObjectWriter(store, None, SYSTEM_CLOCK),
    )

    async def submit(name):
        acting.set(Caller(name))
        await writer.apply([manifests.check(job(name))[0]])

    await asyncio.gather(submit("ann"), submit("bob"))
    audit.close()
    entries = map(orjson.loads, (tmp_path / "log").read_bytes().splitlines())
    assert sorted((e["caller"], e["action"], e["name"], e["outcome"]) for e in entries) == [
        (name, "create", name, end) for name in ("ann", "bob") for end in ("done", "started")
    ]


async def test_a_caller_that_hangs_up_or_a_failed_write_stops_no_later_call(store, monkeypatch):
    writer, commit = ObjectWriter(store, None, SYSTEM_CLOCK), store.etcd.commit
    leaving, staying = (
        asyncio.create_task(writer.apply([manifests.check(job(name))[0]])) for name in "ab"
    )

    async def interrupted(txn):
        leaving.cancel()
        return await commit(txn)

    async def failing(txn):
        raise UnavailableError("no quorum")

    monkeypatch.setattr(store.etcd, "commit", interrupted)
    assert (await staying)[0].new.uid in store.listers.workloads
    monkeypatch.setattr(store.etcd, "commit", failing)
    errors = await apply_together([writer], job("c"), job("d"))
    assert [str(error) for error in errors] == ["no quorum"] * 2
    monkeypatch.undo()
    await apply_together([writer], job("c"))
    assert sorted(stored.name[1] for stored in store.listers.workloads.values()) == ["a", "b", "c"]


async def test_callers_share_a_read_but_none_that_began_before_them(store, monkeypatch):
    etcd, read, reads = store.etcd, store.etcd.revision, []
    answered, held = asyncio.Event(), asyncio.Event()

    async def slow_at_first():
        reads.append(revision := await read())
        if len(reads) == 1:
            answered.set()
            await held.wait()
        return revision

    monkeypatch.setattr(etcd, "revision", slow_at_first)
    early = asyncio.create_task(etcd.shared_revision())
    await answered.wait()
    written = await etcd.commit(Txn({fmt.key(fmt.SUMMARIES, "west"): fmt.encode({})}))
    late = await asyncio.gather(*(etcd.shared_revision() for _ in range(16)))
    held.set()
    assert set(late) == {written.revision}
    assert reads == [await early, written.revision]
