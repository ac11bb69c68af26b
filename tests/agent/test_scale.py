"""Tests orders and reports that are far larger than one message."""

import asyncio

import pytest

from hyperfed.fleet import Fleet
from hyperfed_agent.core.outbox import PART_BYTES
from hyperfed_sandbox.members import local_members
from tests.agent.objects import CHECK, CLUSTER, Work
from tests.support import eventually

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def kubeconfig(tmp_path_factory):
    """A member of its own, which these tests leave too full for others."""
    fleet = Fleet.model_validate({"clusters": [{"name": CLUSTER}]})
    with local_members(tmp_path_factory.mktemp("large"), fleet, volcano=False) as kubeconfigs:
        yield kubeconfigs[CLUSTER]


async def test_two_thousand_specs_of_64_kib(rig):
    works = [Work(f"j{n}", pod_notes={"padding": "x" * 65536}) for n in range(2000)]
    stream = await rig.start()
    for start in range(0, 2000, 16):
        part = [work.order(CHECK) for work in works[start : start + 16]]
        stream.orders(*part, full=True, more=start + 16 < 2000)
    await eventually(lambda: len(stream.children) == 2000, 200)
    assert {stream.presence(work) for work in works} == {"ACCEPTED"}


async def test_five_thousand_nodes(rig, kube):
    labels = {f"example.com/feature-{n}": "x" * 60 for n in range(12)}

    async def add(names):
        for name in names:
            await kube.create("/api/v1/nodes", {"metadata": {"name": f"n{name}", "labels": labels}})

    await asyncio.gather(*(add(range(start, 5000, 8)) for start in range(8)))
    stream = await rig.start()
    parts = [part for part in stream.parts if part.full]
    assert len(stream.nodes) == len(stream.usage) == 5000
    assert [part.more for part in parts] == [True] * (len(parts) - 1) + [False]
    assert len(parts) > 4
    assert max(part.ByteSize() for part in parts) < 1.2 * PART_BYTES
