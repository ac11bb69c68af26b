"""Tests the real services, wired by their specs, with leases and timeouts in virtual time."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from hyperfed import AsyncClient, features
from hyperfed.config import ClientConfig
from hyperfed.kinds.podsets import Ref
from hyperfed.quantity import UNIT
from hyperfed_hub.model.reports import MemberInfo, Node, Report
from hyperfed_services.server.services import SERVICES
from hyperfed_services.server.spec import ServiceSpec
from hyperfed_services.store import format as fmt
from hyperfed_services.store.leadership import LEASE_SECONDS
from tests.sdk.manifests.builders import with_metadata
from tests.services.objects import config_map, job
from tests.services.virtual_hubs import VirtualHubs, apply


@pytest.fixture
def virtual(tmp_path):
    return VirtualHubs(tmp_path)


def controller_of(hub):
    term = hub.leader_service.terms.get(fmt.CONTROLLER)
    return term and term.service


async def connect(hub, *clusters):
    for name in clusters:
        await hub.objects.register(name)
        report = Report(
            full=True,
            info=MemberInfo(
                kinds=frozenset({"batch.volcano.sh/v1alpha1/Job"}),
                features=frozenset({features.WORKDIR, features.POD_EXEC}),
            ),
            nodes={"n": Node("n", dict.fromkeys(("nvidia.com/gpu", "pods"), 8 * UNIT))},
            fixtures={Ref(kind, "", "default"): "" for kind in ("Namespace", "Queue")},
        )
        controller_of(hub).report(name, report)


def cluster_of(hub, stored):
    [child] = hub.listers.placements[stored.uid].children.values()
    return child.cluster


async def test_a_standby_leads_only_once_the_lease_of_a_cut_off_leader_has_run_out(virtual):
    clock = virtual.clock
    async with virtual.start("a") as first, virtual.start("b") as second:
        await connect(first, "west")
        await clock.advance(3 * LEASE_SECONDS)
        old = controller_of(first)
        assert old.heartbeat("west")

        virtual.links["a"].dead = True
        await clock.advance(LEASE_SECONDS - 0.9)
        assert not old.heartbeat("west"), "it must stop renewing agents before another can lead"
        assert not controller_of(second)
        await clock.advance(1.2)
        assert controller_of(second).heartbeat("west")

        virtual.links["a"].dead = False
        await clock.advance(1)
        assert not controller_of(first)


async def test_a_job_fails_over_when_its_cluster_has_been_silent_for_the_loss_timeout(virtual):
    notes = {"hyperfed.io/on-cluster-loss": "Failover", "hyperfed.io/cluster-loss-timeout": "60s"}
    async with virtual.start() as hub:
        await connect(hub, "east", "north", "west")
        [stored] = await apply(hub, with_metadata(job(), annotations=notes))
        await virtual.clock.advance(1)
        controller_of(hub).disconnect(lost := cluster_of(hub, stored))
        await virtual.clock.advance(59)
        assert cluster_of(hub, stored) == lost
        await virtual.clock.advance(2)
        assert cluster_of(hub, stored) not in ("", lost)
        assert "FailedOver" in [e.reason for e in hub.listers.placements[stored.uid].events]


async def test_one_spec_adds_a_role_with_its_own_election(virtual):
    running = []

    @asynccontextmanager
    async def start(deps):
        running.append(name := deps.settings.data_dir.name)
        try:
            yield
        finally:
            running.remove(name)

    specs = (*SERVICES, ServiceSpec("reporter", "reporter", start))
    async with virtual.start("a", specs), virtual.start("b", specs):
        assert running == ["a"]
        virtual.links["a"].dead = True
        await virtual.clock.advance(LEASE_SECONDS + 1)
        virtual.links["a"].dead = False
        await virtual.clock.advance(1)
        assert running == ["b"]
    assert running == []


async def test_a_hub_in_this_process_serves_clients_and_leaves_no_task(virtual):
    before = asyncio.all_tasks()
    async with virtual.start() as hub:
        config = ClientConfig.load(hub.settings.data_dir / "config.yaml")
        async with AsyncClient(config) as client:
            await client.apply(config_map("settings"))
            assert [each.name for each in await client.list("configmap")] == ["settings"]
    names = {task.get_name() for task in asyncio.all_tasks() - before}
    assert not names & {spec.name for spec in SERVICES}
