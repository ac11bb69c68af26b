"""Tests what the agent says of DRA claims, on a real API server and with its chart's rights."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import pytest

from hyperfed.kube import KubeError, informer
from hyperfed_agent.core.cluster.device_claims import read_claim
from hyperfed_agent.core.model import Ref
from hyperfed_agent.paths import path_of
from hyperfed_agent.watch.device_watches import DeviceWatches
from tests.simulation.applies.loop import VirtualLoop
from tests.support import eventually

API = "resource.k8s.io/v1"
DRIVER = "gpu.example.com"


def claim_spec(request):
    return {"devices": {"requests": [{"name": "gpu", **request}]}}


@pytest.mark.usefixtures("documented_rights")
async def test_a_claim_is_usable_once_its_class_and_devices_exist(rig, kube, namespace):
    async def create(kind, name, spec, place=""):
        obj = {"apiVersion": API, "kind": kind, "metadata": {"name": name}, "spec": spec}
        await kube.create(path_of(Ref(API, kind).at(place)), obj)
        return path_of(Ref(API, kind).at(place, name))

    def said():
        return {ref.name: text for ref, text in hub.fixtures.items() if ref.api_version == API}

    async def both_say(text):
        await eventually(lambda: said() == {"one-gpu": text, "shared": text})

    spec = claim_spec({"exactly": {"deviceClassName": DRIVER}})
    template = await create("ResourceClaimTemplate", "one-gpu", {"spec": spec}, namespace)
    hub = await rig.start()
    await create("ResourceClaim", "shared", spec, namespace)
    await both_say(f"needs the DeviceClass {DRIVER}, which isn't there")

    device_class = await create("DeviceClass", DRIVER, {})
    await both_say("needs devices, and no ResourceSlice there lists any")

    pool = {"name": "node", "generation": 1, "resourceSliceCount": 1}
    listed = {"driver": DRIVER, "nodeName": "node", "pool": pool, "devices": [{"name": "gpu-0"}]}
    devices = await create("ResourceSlice", "node", listed)
    await both_say("")

    for path in (devices, template):
        await kube.delete(path)
    await eventually(lambda: said().keys() == {"shared"} and said()["shared"])
    await kube.delete(device_class)


def test_forbidden_watches_retry_slowly_and_open_once_the_rights_are_given(monkeypatch):
    loop, refused, opened = VirtualLoop(), Counter(), {}
    monkeypatch.setattr(informer, "time", SimpleNamespace(monotonic=loop.time))

    async def get(path, params=None):
        if params is None:
            return {"preferredVersion": {"groupVersion": API}}
        if loop.time() < 3600:
            refused[path] += 1
            raise KubeError(403, "Forbidden", "forbidden")
        return {"metadata": {"resourceVersion": "1"}}

    @asynccontextmanager
    async def watch(path, *_):
        opened[path] = loop.time()
        yield await asyncio.Future()

    watches = DeviceWatches(SimpleNamespace(get=get, watch=watch), None)
    with asyncio.Runner(loop_factory=lambda: loop) as runner, suppress(TimeoutError):
        runner.run(asyncio.wait_for(watches.run(), 3640))
    assert max(refused.values()) < 180
    assert len(opened) == 4


@pytest.mark.parametrize(
    ("request_", "classes"),
    [
        ({"deviceClassName": "a"}, ("a",)),
        ({"firstAvailable": [{"deviceClassName": "a"}, {"deviceClassName": "b"}]}, ("a", "b")),
    ],
)
def test_a_request_is_read_in_its_beta_form_and_with_alternatives(request_, classes):
    obj = {"metadata": {"name": "c", "namespace": "default"}, "spec": claim_spec(request_)}
    assert read_claim(Ref(API, "ResourceClaim"), obj).requests == (classes,)


def test_the_claim_of_a_single_pod_is_not_reported():
    metadata = {"name": "c", "namespace": "default", "ownerReferences": [{"kind": "Pod"}]}
    assert read_claim(Ref(API, "ResourceClaim"), {"metadata": metadata, "spec": {}}) is None
