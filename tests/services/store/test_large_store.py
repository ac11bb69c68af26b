"""Tests what must not cost more, or pause longer, in a hub that holds a great deal."""

import asyncio
import gc
import weakref
from types import SimpleNamespace

import orjson
import pytest
from aetcd import rpc

from hyperfed import manifests
from hyperfed.errors import UnavailableError
from hyperfed.kinds.podsets import Ref
from hyperfed.kinds.workload import read_workload
from hyperfed.registry import CONFIG_MAP, HYPERJOB, kind_of
from hyperfed.v1.leader_pb2 import DescribeRequest, Workloads
from hyperfed_hub.cache.state import FleetState
from hyperfed_hub.model.reports import AttemptId, MemberInfo, Node, Report
from hyperfed_hub.scheduler.scheduler import Scheduler
from hyperfed_services.api.changes import bare_cluster
from hyperfed_services.controllers.controller import Controller
from hyperfed_services.election.leader_service import LeaderService
from hyperfed_services.runtime import gc as memory
from hyperfed_services.runtime.clock import SYSTEM_CLOCK
from hyperfed_services.server.main import run_hub
from hyperfed_services.settings import HubSettings
from hyperfed_services.store import format as fmt
from hyperfed_services.store.etcd import Entry, Etcd, EtcdSettings
from hyperfed_services.store.format import Stored
from hyperfed_services.store.indexer import Indexer
from hyperfed_services.store.listers import Listers
from hyperfed_services.store.watch_cache import WatchCache
from tests.services.agents import GPU
from tests.services.objects import config_map, job


def stored(obj):
    checked, _ = manifests.check(orjson.loads(orjson.dumps(obj)))
    checked["metadata"] |= {"uid": f"uid-{checked['metadata']['name']}"}
    if kind_of(checked).namespaced:
        checked["metadata"]["namespace"] = "default"
    return Stored(checked, 0.0)


class Store:
    """Stands in for etcd under a watch cache."""

    def __init__(self):
        self.entries, self.revision = {}, 0

    async def pages(self, _):
        yield list(self.entries.values()), self.revision

    def put(self, key, value):
        self.revision += 1
        self.entries[key] = Entry(key, value, self.revision)

    def add(self, obj):
        new = stored(obj)
        self.put(fmt.object_key(new.kind, new.name), new.encoded())
        return new


async def test_names_stay_in_order_without_being_sorted_again():
    cache = WatchCache(store := Store(), SYSTEM_CLOCK)
    for name in "db":
        store.add(config_map(name))
    await cache.load()
    names = cache.listers.names(CONFIG_MAP)
    for name in "eacb":
        store.add(config_map(name, "2"))
    del store.entries[fmt.object_key(CONFIG_MAP, ("default", "d"))]
    await cache.load()
    assert cache.listers.names(CONFIG_MAP) is names
    assert [name for _, name in names] == list("abce")


async def test_a_stored_template_shares_its_workloads():
    cache = WatchCache(store := Store(), SYSTEM_CLOCK)
    new = store.add(job())
    [group] = new.workload.groups.values()
    digest = group.template.digest
    store.put(fmt.key(fmt.TEMPLATES, new.uid, digest), fmt.encode(group.template.manifest))
    await cache.load()
    [group] = cache.listers.objects[HYPERJOB][new.name].workload.groups.values()
    assert cache.listers.templates[new.uid][digest] is group.template


async def test_only_the_clusters_that_were_asked_about_are_described():
    leader_service = LeaderService(cache := WatchCache(Store(), SYSTEM_CLOCK), SYSTEM_CLOCK)
    controller = Controller(cache.listers, SimpleNamespace(lapses=0), 600, SYSTEM_CLOCK)
    for name in "abc":
        controller.state.put_object(stored(bare_cluster(name)).object)
    with leader_service.leading(fmt.CONTROLLER, "term", controller):
        few = await leader_service.Describe(
            DescribeRequest(clusters=["b"], contacts_of=Workloads()), None
        )
        of_an_older_hub = await leader_service.Describe(DescribeRequest(), None)
    assert set(few.contacts) == {"b"}
    assert set(of_an_older_hub.contacts) == set("abc")


async def test_a_scrape_counts_only_the_clusters_that_changed():
    controller = Controller(Listers(Indexer()), SimpleNamespace(lapses=0), 600, SYSTEM_CLOCK)
    for name in "ab":
        controller.state.put_object(stored(bare_cluster(name)).object)
        controller.report(name, Report(full=True, nodes={"n": Node("n", {GPU: 8000})}))
    before = controller.capacities()
    controller.report("b", Report(usage={"n": {GPU: 3000}}))
    after = controller.capacities()
    assert after["a"] is before["a"]
    assert after["b"]["resources"][GPU] == {"total": "8", "free": "5"}
    cordoned = bare_cluster("b") | {"spec": {"unschedulable": True}}
    controller.state.put_object(stored(cordoned).object)
    assert controller.capacities()["b"]["resources"][GPU] == {"total": "8", "free": "0"}


def test_a_backlog_is_followed_in_slices_and_no_turn_comes_early():
    state = FleetState()
    scheduler = Scheduler(state)
    state.put_object(stored(bare_cluster("a")).object)
    info = MemberInfo(kinds=frozenset(["batch.volcano.sh/v1alpha1/Job"]))
    fixtures = {Ref("Namespace", "", "default"): "", Ref("Queue", "", "default"): ""}
    nodes = {"n": Node("n", {GPU: 8000, "pods": 1000})}
    state.report("a", Report(True, info, nodes, fixtures=fixtures))
    for name, created in (("young", 2), ("younger", 3), ("old", 1)):
        state.put_workload(read_workload(stored(job(name)).object, created))
    assert scheduler.catch_up(10, 2) == []
    assert list(state.events.workloads) == ["uid-old"]
    assert {change.uid for change in scheduler.decide(10)} == {"uid-old"}


async def test_work_that_restarted_clocks_touch_is_followed_in_slices(monkeypatch):
    monkeypatch.setattr("hyperfed_services.controllers.controller._SLICE", 2)
    leadership = SimpleNamespace(lapses=0, certain=True)
    controller = Controller(Listers(Indexer()), leadership, 600, SYSTEM_CLOCK)
    state = controller.state
    state.put_object(stored(bare_cluster("a")).object)
    for name in "abcde":
        state.put_workload(stored(job(name)).workload)
        state.members["a"].leaving.add(AttemptId(f"uid-{name}", name, 1))
    state.events.workloads.clear()
    state.restart_clocks()
    assert await controller._catch_up()
    assert list(state.events.workloads) == ["uid-e"]


@pytest.mark.parametrize(("most_keys", "most_calls"), [(10**6, 35), (200, 102)])
async def test_many_keys_are_read_in_long_pages_unless_those_fail(most_keys, most_calls):
    etcd, limits = Etcd(EtcdSettings(())), []
    keys = [b"/k%05d" % number for number in range(20_000)]

    async def call(service, method, request):
        limits.append(request.limit)
        if request.limit > most_keys:
            raise UnavailableError("too slow")
        left = [key for key in keys if key >= request.key]
        kvs = [{"key": key} for key in left[: request.limit]]
        return rpc.RangeResponse(kvs=kvs, count=len(left), more=len(left) > len(kvs))

    etcd.call = call
    entries, _ = await etcd.read("/k")
    assert [entry.key.encode() for entry in entries] == keys
    assert len(limits) <= most_calls


class Cycle:
    def __init__(self):
        self.itself = self


def test_growth_that_the_store_or_a_request_accounts_for_causes_no_walk(monkeypatch):
    blocks, freezer = 100, memory.HeapFreezer(large_blocks=99)
    monkeypatch.setattr(memory.sys, "getallocatedblocks", lambda: blocks)
    freezer.needed = lambda: 500
    with freezer.in_force():
        cycle = Cycle()
        gc.collect()
        old, blocks = weakref.ref(cycle), 500
        del cycle
        gc.collect()
        assert old()
        blocks = 501
        with memory.serving(1):
            gc.collect()
        assert old()
        gc.collect()
        assert not old()


def test_a_large_heap_is_walked_again_only_once_it_has_doubled(monkeypatch):
    blocks = 100
    monkeypatch.setattr(memory.sys, "getallocatedblocks", lambda: blocks)
    with memory.HeapFreezer(large_blocks=99).in_force():
        cycle = Cycle()
        gc.collect()
        old, young = weakref.ref(cycle), weakref.ref(Cycle())
        del cycle
        gc.collect()
        assert old()
        assert not young()
        blocks = 201
        gc.collect()
        assert not old()
    assert not gc.get_freeze_count()


async def test_waiting_work_is_queued_before_any_agent_has_called(monkeypatch):
    monkeypatch.setattr("hyperfed_services.controllers.controller._SLICE", 2)
    cache = WatchCache(store := Store(), SYSTEM_CLOCK)
    for name in "abcd":
        store.add(job(name))
    await cache.load()
    controller = Controller(cache.listers, SimpleNamespace(lapses=0), 600, SYSTEM_CLOCK)
    await controller.queue_backlog()
    assert set(controller.scheduler.waiting) == {f"uid-{name}" for name in "abcd"}
    assert not controller.state.events.workloads
    assert not controller.state.placements


async def test_the_store_is_accounted_for_before_the_first_term_begins(tmp_path, monkeypatch):
    """A new controller doubles the heap, and a walk over that could cost it the lease."""
    needed = asyncio.Future()

    async def prepare(_):
        [freezer] = (each for each in gc.callbacks if isinstance(each, memory.HeapFreezer))
        needed.set_result(freezer.needed())

    monkeypatch.setattr(Controller, "prepare", prepare)
    async with asyncio.TaskGroup() as tasks:
        hub = tasks.create_task(run_hub(HubSettings(tmp_path, "127.0.0.1:0")))
        await needed
        hub.cancel()
    assert needed.result() > 0
