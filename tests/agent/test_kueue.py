"""Tests whether the agent reports a member's Kueue, on a real API server."""

from dataclasses import replace

import pytest

from hyperfed.kueue import fixtures
from hyperfed_sandbox.standin.crds import _crd
from hyperfed_sandbox.standin.provision import install
from tests.support import eventually

CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"


@pytest.mark.variant
@pytest.mark.parametrize("ignores", [False, True])
async def test_a_kueue_with_only_some_of_its_kinds_is_reported_unless_ignored(rig, kube, ignores):
    crd = _crd(f"{fixtures.GROUP}/v1beta1", fixtures.CLUSTER_QUEUE, [], {}, scope="Cluster")
    await install(kube, [crd], [])
    rig.settings = replace(rig.settings, ignore_kueue=ignores)
    hub = await rig.start()
    await eventually(lambda: hub.nodes)
    reported = [text for ref, text in hub.fixtures.items() if ref.kind == fixtures.INSTALLATION]
    path = f"{CRDS}/{crd['metadata']['name']}"
    await kube.delete(path)
    await eventually(lambda: _is_gone(kube, crd))
    assert reported == ([] if ignores else [""])


async def _is_gone(kube, crd):
    listed = (await kube.get(CRDS))["items"]
    return all(each["metadata"]["name"] != crd["metadata"]["name"] for each in listed)
