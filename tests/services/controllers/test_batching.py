"""Tests how many writes the leaders make for new jobs, in this process against a real etcd."""

import asyncio
from collections import Counter

import pytest

from hyperfed import manifests
from hyperfed.kinds.podsets import Ref
from hyperfed.quantity import UNIT
from hyperfed.v1.member_pb2 import INTENT_CREATE, INTENT_KEEP
from hyperfed_hub.assignments.manifests import orders
from hyperfed_hub.model.records import Stage
from hyperfed_hub.model.reports import ChildReport, MemberInfo, Node, Presence, Report
from hyperfed_services.api.writer import ObjectWriter
from hyperfed_services.controllers import aggregator as aggregating
from hyperfed_services.controllers import controller as controlling
from hyperfed_services.controllers.aggregator import Aggregator
from hyperfed_services.controllers.controller import Controller
from hyperfed_services.gateway.assignments import AssignmentCache
from hyperfed_services.runtime import pacing
from hyperfed_services.runtime.clock import SYSTEM_CLOCK
from hyperfed_services.store import format as fmt
from hyperfed_services.store.watch_cache import WatchCache
from tests.services.objects import job
from tests.services.roaming import quorum  # noqa: F401
from tests.services.store.test_leadership import elected, store  # noqa: F401
from tests.support import eventually


class Leaders:
    def __init__(self, store, leadership):  # noqa: F811
        self.store, self.writer, self.writes = (
            store,
            ObjectWriter(store, None, SYSTEM_CLOCK),
            Counter(),
        )
        self.controller = Controller(store.listers, leadership, 600, SYSTEM_CLOCK)
        self.aggregator = Aggregator(store.listers, leadership, SYSTEM_CLOCK)
        store.audit_hook = self._count

    def _count(self, txn, write):
        self.writes.update({key.split("/")[2] for key in txn.writes})
        return write

    async def submit(self, *names):
        changes = await self.writer.apply([manifests.check(job(name))[0] for name in names])
        return [change.new.uid for change in changes]

    async def placed(self, *uids):
        await eventually(lambda: self.store.listers.placements.keys() >= set(uids))

    def report(self, uids, phase):
        ids = [order.id for uid in uids for order in orders(self.store.listers.placements[uid])]
        children = {id_: ChildReport(id_, Presence.PRESENT, phase=phase) for id_ in ids}
        for leader in (self.controller, self.aggregator):
            leader.report("west", Report(children=children))

    async def phase(self, uid):
        status = await eventually(lambda: self.store.listers.statuses.get(uid))
        return status["children"][0]["phase"]


@pytest.fixture
async def leaders(store):  # noqa: F811
    leadership = await elected(store, "a")
    leaders = Leaders(store, leadership)
    await leaders.writer.register("west")
    west = Report(
        full=True,
        info=MemberInfo(kinds=frozenset({"batch.volcano.sh/v1alpha1/Job"})),
        nodes={"n": Node("n", dict.fromkeys(("nvidia.com/gpu", "pods"), 100 * UNIT))},
        fixtures={Ref(kind, "", "default"): "" for kind in ("Namespace", "Queue")},
    )
    leaders.controller.report("west", west)
    running = (leadership.keep(), leaders.controller.run(), leaders.aggregator.run())
    tasks = [asyncio.create_task(loop) for loop in running]
    yield leaders
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def test_a_jobs_way_to_its_first_phase_costs_one_status(leaders, monkeypatch):
    monkeypatch.setattr(aggregating, "_FIRST_STATUS_SECONDS", 600)
    [uid] = await leaders.submit("llm")
    await leaders.placed(uid)
    leaders.report([uid], "")
    await eventually(lambda: leaders.writes[fmt.PLACEMENTS] == 2)
    leaders.report([uid], "Running")
    assert await leaders.phase(uid) == "Running"
    assert leaders.writes[fmt.STATUSES] == 1


async def test_a_job_that_no_member_reports_gets_its_status_all_the_same(leaders):
    [uid] = await leaders.submit("llm")
    assert await leaders.phase(uid) == "Creating"


async def test_only_a_burst_makes_the_controller_collect_changes(leaders, monkeypatch):
    monkeypatch.setattr(pacing, "_PAUSE_SECONDS", 600)
    for name in "abc":
        await leaders.placed(*await leaders.submit(name))
    await leaders.placed(*await leaders.submit(*"defg"))
    for name in "hij":
        await leaders.submit(name)
    assert (len(leaders.store.listers.placements), leaders.writes[fmt.PLACEMENTS]) == (7, 4)


async def test_a_routine_report_rides_along_but_an_end_does_not_wait(leaders, monkeypatch):
    monkeypatch.setattr(controlling, "_ROUTINE_SECONDS", 600)
    [first] = await leaders.submit("first")
    await leaders.placed(first)
    leaders.report([first], "Running")
    assert await leaders.phase(first) == "Running"
    await leaders.placed(*await leaders.submit("second"))
    [child] = leaders.store.listers.placements[first].children.values()
    assert (child.stage, leaders.writes[fmt.PLACEMENTS]) == (Stage.CREATED, 2)
    leaders.report([first], "Completed")
    await eventually(lambda: leaders.store.listers.placements[first].outcome)


async def test_an_agent_is_told_to_keep_a_job_once(leaders):
    outbox = AssignmentCache(leaders.store.listers, SYSTEM_CLOCK).open("west")

    def intents():
        outbox.wake.clear()
        return [order.intent for part in outbox.drain() for order in part.assignments]

    [uid] = await leaders.submit("llm")
    await leaders.placed(uid)
    assert intents() == [INTENT_CREATE]
    leaders.report([uid], "")
    await outbox.wake.wait()
    assert intents() == [INTENT_KEEP]
    before = leaders.store.listers.placements[uid]
    leaders.report([uid], "Completing")
    await eventually(lambda: leaders.store.listers.placements[uid] != before)
    assert not intents()


async def test_what_the_cache_keeps_of_its_own_writes_is_what_another_reads(leaders):
    [uid] = await leaders.submit("llm")
    await leaders.placed(uid)
    await (other := WatchCache(leaders.store.etcd, SYSTEM_CLOCK)).load()
    assert leaders.store.listers.placements[uid] is leaders.controller.state.placements[uid]
    assert other.listers.placements == leaders.store.listers.placements
    assert other.listers.templates == leaders.store.listers.templates
    assert other.listers.workloads[uid].object == leaders.store.listers.workloads[uid].object
