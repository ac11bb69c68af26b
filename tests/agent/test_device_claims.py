"""Tests what the agent says of DRA devices and claims."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import orjson
import pytest

from hyperfed.dra.claims import content_of, read_spec
from hyperfed.dra.inventory import LAYOUT, PREFIX
from hyperfed.dra.objects import read_class, read_slice
from hyperfed.dra.taint_rules import read_taint_rule
from hyperfed.dra.tracker import DeviceTracker
from hyperfed.kube import KubeError, informer
from hyperfed.quantity import UNIT
from hyperfed.v1 import member_pb2 as pb
from hyperfed.v1.gateway_pb2 import DeviceSelectors
from hyperfed_agent.core.cluster.devices import read_claim
from hyperfed_agent.core.model import Ref
from hyperfed_agent.paths import path_of
from hyperfed_agent.watch.device_watches import DeviceWatches
from tests.agent.objects import CLUSTER, Work
from tests.hub import devices as d
from tests.simulation.applies.loop import VirtualLoop
from tests.support import eventually

CLAIM = Ref(d.API, "ResourceClaim")
ALPHA = "resource.k8s.io/v1alpha3"


def counts(amounts):
    devices = (n for name, n in amounts.items() if name.startswith(PREFIX) and name != LAYOUT)
    return sorted(n // UNIT for n in devices)


@pytest.mark.usefixtures("documented_rights")
async def test_devices_are_resources_of_their_node(rig, kube, namespace):
    async def create(obj, place=""):
        metadata = {"name": obj["metadata"]["name"]}
        await kube.create(path_of(Ref(d.API, obj["kind"]).at(place)), obj | {"metadata": metadata})
        return path_of(Ref(d.API, obj["kind"]).at(place, metadata["name"]))

    node = f"{CLUSTER}-0"
    made = [await create(d.classes()[0]), await create(d.resource_slice(node, d.gpus()))]
    claim = await create(held := d.allocated(node, 0, 1, 2, name="shared"), namespace)
    await kube.patch(f"{claim}/status", {"status": held["status"]})
    hub = await rig.start()
    await eventually(lambda: hub.nodes)
    assert (counts(hub.nodes[node].allocatable), counts(hub.usage[node])) == ([8], [3])
    assert hub.nodes[node].gpu_product == d.H100
    assert CLAIM.at(namespace, "shared") in hub.fixtures

    first = d.template(d.choice(1, f"{d.GPU}.uuid == '{node}-0'"))
    made.append(await create(first, namespace))
    await eventually(lambda: counts(hub.usage[node]) == [1, 2])
    await kube.delete(claim)
    await eventually(lambda: not counts(hub.usage[node]))
    for path in made:
        await kube.delete(path)
    await eventually(lambda: not counts(hub.nodes[node].allocatable))


def test_a_jobs_devices_are_its_own_and_are_free_once_its_pod_has_gone(bench):
    devices, hub, work = bench.core.devices, bench.hub, Work()
    bench.core.node_changed(None, pb.Node(name="n1", ready=True))
    devices.tracker.class_changed(None, read_class(d.classes()[0]))
    devices.tracker.slice_changed(None, read_slice(d.resource_slice("n1", d.gpus())))
    devices.watches_changed("")
    bench.orders(work.order(pb.INTENT_CREATE))
    pod = bench.pod(work, 0, uid="u")
    obj = d.allocated("n1", 0, 1)
    obj["metadata"]["ownerReferences"] = [{"kind": "Pod"}]
    obj["status"]["reservedFor"] = [{"uid": "u"}]
    devices.claim_changed(None, claim := read_claim(CLAIM, obj))
    bench.settle()
    assert counts(hub.child(work).usage[0].used) == counts(hub.usage["n1"]) == [2]
    assert claim.ref not in hub.fixtures

    bench.orders(device_selectors=DeviceSelectors(expressions=[f"{d.GPU}.index == 1"]))
    assert counts(hub.child(work).usage[0].used) == counts(hub.usage["n1"]) == [1, 1]
    bench.delete(pod)
    assert counts(hub.usage["n1"]) == []
    devices.claim_changed(claim, None)
    devices.claim_changed(None, read_claim(CLAIM, d.allocated("n1", 0)))
    bench.settle()
    assert counts(hub.usage["n1"]) == [1]


def test_forbidden_watches_retry_slowly_and_open_once_the_rights_are_given(monkeypatch, bench):
    loop, refused, opened, said = VirtualLoop(), Counter(), {}, {}
    monkeypatch.setattr(informer, "time", SimpleNamespace(monotonic=loop.time))

    async def get(path, params=None):
        if params is None:
            versions = [{"groupVersion": version} for version in (d.API, ALPHA)]
            rules = [{"name": "devicetaintrules"}] if path.endswith(ALPHA) else []
            return {"versions": versions, "resources": rules}
        if loop.time() < 3600:
            refused[path] += 1
            raise KubeError(403, "Forbidden", "forbidden")
        return {"metadata": {"resourceVersion": "1"}}

    @asynccontextmanager
    async def watch(path, *_):
        opened[path] = loop.time()
        yield events()

    async def events():
        yield await asyncio.Future()

    def on_status():
        bench.settle()
        said[bench.hub.fixtures.get(Ref(d.API, "ResourceSlice")), watches.synced] = None

    watches = DeviceWatches(SimpleNamespace(get=get, watch=watch), bench, on_status)
    with asyncio.Runner(loop_factory=lambda: loop) as runner, suppress(TimeoutError):
        runner.run(asyncio.wait_for(watches.run(), 3640))
    assert max(refused.values()) < 180
    assert len(opened) == 5
    assert f"/apis/{ALPHA}/devicetaintrules" in opened
    blind = "its agent can't read its DRA devices: forbidden"
    assert list(said) == [(None, False), (blind, True), ("", True)]


@pytest.mark.parametrize(
    ("selector", "effect", "tainted"),
    [
        (None, "NoSchedule", 0),
        ({}, "None", 0),
        ({}, "NoExecute", 16),
        ({"driver": d.NVIDIA, "pool": "n1"}, "NoSchedule", 8),
        ({"device": "d3"}, "NoSchedule", 2),
        ({"driver": d.NIC}, "NoSchedule", 0),
        ({"deviceClassName": d.MIG}, "NoSchedule", 0),
        ({"deviceClassName": "absent"}, "NoSchedule", 0),
        ({"selectors": [{"cel": {"expression": f"{d.GPU}.index < 3"}}]}, "NoSchedule", 6),
    ],
)
def test_a_rule_taints_the_devices_that_it_selects_until_it_is_deleted(selector, effect, tainted):
    def count():
        tracker.refresh()
        groups = orjson.loads(tracker.inventory)["groups"]
        amounts = (item for node in ("n1", "n2") for item in tracker.allocatable(node).items())
        return sum(n // UNIT for name, n in amounts if name != LAYOUT and groups[name]["taints"])

    tracker = DeviceTracker()
    for each in d.classes():
        tracker.class_changed(None, read_class(each))
    for node in ("n1", "n2"):
        tracker.set_node(node, {}, {})
        tracker.slice_changed(None, read_slice(d.resource_slice(node, d.gpus())))
    spec = {"deviceSelector": selector, "taint": {"key": "repair", "effect": effect}}
    rule = read_taint_rule({"metadata": {"name": "rule"}, "spec": spec})
    assert count() == 0
    tracker.taint_rule_changed(None, rule)
    assert count() == tainted
    tracker.taint_rule_changed(rule, None)
    assert count() == 0


def test_the_first_beta_version_is_read_as_the_later_ones():
    wanted, listed = d.template(d.choice(2)), d.resource_slice("n", d.gpus(1))
    beta = d.template()
    beta["spec"]["spec"]["devices"]["requests"] = [{"name": "r0", **d.choice(2)}]
    assert read_spec(content_of(beta)) == read_spec(content_of(wanted))
    [device] = listed["spec"]["devices"]
    nested = listed["spec"] | {"devices": [{"name": device["name"], "basic": device}]}
    assert read_slice(listed | {"spec": nested}) == read_slice(listed)
