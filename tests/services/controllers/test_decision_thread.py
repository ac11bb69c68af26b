"""While a decision runs, the hub goes on serving, and stores nothing that has become outdated."""

import asyncio
import threading
from contextlib import asynccontextmanager

import orjson
import pytest

from hyperfed.registry import HYPERJOB, NAMESPACE
from hyperfed.v1.leader_pb2 import DescribeRequest
from hyperfed_services.controllers import decision_thread
from hyperfed_services.controllers.decision_thread import HUNG_SECONDS, DecisionThread
from hyperfed_services.runtime.clock import SYSTEM_CLOCK
from hyperfed_services.store.leadership import LEASE_SECONDS
from tests.hub.builders import annotated, only, policy, queue, selecting, with_metadata
from tests.sdk.manifests.builders import manifest
from tests.services.objects import job
from tests.services.test_virtual_time import cluster_of, connect, controller_of
from tests.services.virtual_hubs import VirtualHubs, apply
from tests.support import eventually


@pytest.fixture
def virtual(tmp_path):
    return VirtualHubs(tmp_path)


@asynccontextmanager
async def slow_decision(controller):
    """The next decision that changes something doesn't end before the block does."""
    real, going_on = controller.scheduler.decide, threading.Event()
    decided = threading.Event()

    def decide(now, pacer):
        changes = real(now, pacer)
        if changes and not decided.is_set():
            decided.set()
            going_on.wait()
        return changes

    controller.scheduler.decide = decide
    usual, decision_thread.BLOCK_SECONDS = decision_thread.BLOCK_SECONDS, 0.05
    try:
        yield lambda: eventually(decided.is_set)
    finally:
        decision_thread.BLOCK_SECONDS = usual
        going_on.set()
        await eventually(lambda: controller.thread.is_idle)


async def message(virtual, hub, stored):
    request = DescribeRequest(workload_uids=[stored.uid], queues=["default"])
    call = asyncio.create_task(hub.leader_service.Describe(request, None))
    await virtual.clock.advance(2)
    return orjson.loads((await call).waiting[stored.uid])["message"]


async def test_a_long_decision_holds_up_no_lease_heartbeat_or_read(virtual):
    async with virtual.start("a") as hub, virtual.start("b") as standby:
        await connect(hub, "west")
        controller = controller_of(hub)
        read, unread = await apply(hub, job("read", pods=2), job("unread", pods=3))
        await virtual.clock.advance(1)
        known = await message(virtual, hub, read)
        assert known.startswith("never fits")
        async with slow_decision(controller) as begun:
            [stored] = await apply(hub, job())
            await begun()
            await virtual.clock.advance(2 * LEASE_SECONDS)
            assert await message(virtual, hub, read) == known
            assert await message(virtual, hub, unread) == "no room now"
            assert controller.heartbeat("west")
            renewed = virtual.clock.now()
        await virtual.clock.advance(1)
        assert controller.state.members["west"].heard == renewed
        assert (cluster_of(hub, stored), controller_of(standby)) == ("west", None)


async def test_a_job_that_is_placed_is_read_without_waiting_for_a_decision(virtual):
    async with virtual.start("a") as hub:
        await connect(hub, "west")
        await connect(hub, "east")
        [placed] = await apply(hub, job("placed"))
        await virtual.clock.advance(1)
        async with slow_decision(controller_of(hub)) as begun:
            await apply(hub, job())
            await begun()
            # The virtual clock stands still, so a read that waited would never return.
            request = DescribeRequest(workload_uids=[placed.uid])
            answer = await asyncio.wait_for(hub.leader_service.Describe(request, None), 10)
            assert not answer.waiting


@pytest.mark.parametrize(
    "change",
    [job(pods=2), policy(selector=selecting(HYPERJOB), clusterAffinity=only("east"))],
    ids=["an edit", "a policy"],
)
async def test_a_decision_is_not_stored_if_its_inputs_changed_while_it_ran(virtual, change):
    async with virtual.start() as hub:
        await connect(hub, "west")
        await virtual.clock.advance(1)
        written = []
        hub.listers.listen(lambda delta: written.extend(delta.placements))
        async with slow_decision(controller_of(hub)) as begun:
            await apply(hub, job())
            await begun()
            await apply(hub, change)
        await virtual.clock.advance(5)
        assert not written
        assert not controller_of(hub).state.placements


@pytest.mark.parametrize("change", [policy(), job("own", gpus=2)], ids=["a policy", "an edit"])
async def test_changes_in_one_namespace_void_no_decision_about_another(virtual, change):
    async with virtual.start() as hub:
        await connect(hub, "west")
        await apply(hub, manifest(NAMESPACE, "busy"))
        await virtual.clock.advance(1)
        written = []
        hub.listers.listen(lambda delta: written.extend(delta.placements))
        async with slow_decision(controller := controller_of(hub)) as begun:
            busy = with_metadata(job("own", gpus=1), namespace="busy")
            _, quiet = await apply(hub, busy, job(gpus=1))
            await begun()
            controller.scheduler.decide = lambda now, pacer: []
            await apply(hub, with_metadata(change, namespace="busy"))
        await virtual.clock.advance(1)
        assert written == list(controller.state.placements) == [quiet.uid]


async def test_a_start_is_not_stored_without_the_outdated_change_that_made_room(virtual):
    async with virtual.start() as hub:
        await connect(hub, "west")
        first = with_metadata(job("first"), namespace="busy")
        await apply(hub, manifest(NAMESPACE, "busy"), queue(gpus=8), first)
        await virtual.clock.advance(1)
        [second] = await apply(hub, job())
        await virtual.clock.advance(1)
        async with slow_decision(controller := controller_of(hub)) as begun:
            await apply(hub, annotated(first, suspend="true"))
            await begun()
            assert second.uid in controller.state.placements
            controller.scheduler.decide = lambda now, pacer: []
            await apply(hub, with_metadata(policy(), namespace="busy"))
        await virtual.clock.advance(1)
        assert second.uid not in hub.listers.placements


async def test_a_write_that_loses_a_race_with_another_namespace_is_sent_again(virtual, monkeypatch):
    async with virtual.start() as hub:
        await connect(hub, "west")
        await apply(hub, manifest(NAMESPACE, "busy"))
        await virtual.clock.advance(1)
        controller = controller_of(hub)
        commit = controller._leadership.commit

        async def overtaken(txn):
            if txn.sources:
                monkeypatch.undo()
                controller.scheduler.decide = lambda now, pacer: []
                await apply(hub, with_metadata(policy(), namespace="busy"))
            return await commit(txn)

        monkeypatch.setattr(controller._leadership, "commit", overtaken)
        [stored] = await apply(hub, job())
        await virtual.clock.advance(1)
        assert cluster_of(hub, stored) == "west"


async def test_a_leader_whose_decision_hangs_gives_up_its_term(virtual):
    async with virtual.start("a") as first, virtual.start("b") as second:
        await connect(first, "west")
        await virtual.clock.advance(1)
        async with slow_decision(hung := controller_of(first)) as begun:
            await apply(first, job())
            await begun()
            await virtual.clock.advance(HUNG_SECONDS - 2)
            assert controller_of(first) is hung
            await virtual.clock.advance(5)
            assert not hung.heartbeat("west")
            assert {controller_of(first), controller_of(second)} - {None, hung}
        await virtual.clock.advance(1)
        assert not first.listers.placements


async def test_work_whose_caller_has_left_keeps_the_state_until_it_ends():
    thread, going_on, order = DecisionThread(SYSTEM_CLOCK), threading.Event(), []
    call = asyncio.create_task(thread.run(lambda: going_on.wait() and order.append("work")))
    await eventually(lambda: not thread.is_idle)
    call.cancel()
    for name in ("first", "second"):
        thread.apply(lambda name=name: order.append(name), urgent=True)
    assert (order, thread.pacer.others_wait()) == ([], True)
    going_on.set()
    await thread.until_readable()
    assert order == ["work", "first", "second"]
    thread.close()


async def test_only_a_very_long_change_is_a_backlog_and_only_until_it_is_made(monkeypatch):
    monkeypatch.setattr(decision_thread, "_DRAIN_SECONDS", -1)
    thread = DecisionThread(SYSTEM_CLOCK)
    for parts, backlog in ((5, False), (500, True)):
        thread.apply_in_slices([list] * parts)
        assert thread.has_backlog is backlog
        await thread.until_readable()
        assert not thread.has_backlog


async def test_a_long_change_lets_the_loop_run_and_is_whole_before_any_reader(monkeypatch):
    monkeypatch.setattr(decision_thread, "_DRAIN_SECONDS", -1)
    thread, made = DecisionThread(SYSTEM_CLOCK), []
    thread.apply_in_slices(lambda n=n: made.append(n) for n in range(5))
    assert made == [0]
    thread.apply(lambda: made.append("later"))
    await thread.until_readable()
    assert made == [0, 1, 2, 3, 4, "later"]
