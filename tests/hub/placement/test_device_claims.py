"""Tests pods that get their devices through DRA claims."""

import pytest

from hyperfed.fleet import Fleet
from hyperfed.kinds.podsets import Ref
from hyperfed_hub.dryrun.plan import preview, state_of
from hyperfed_hub.scheduler.scheduler import Scheduler
from hyperfed_hub.status.pending_status import PendingStatus
from tests.hub import builders as b
from tests.hub import kinds
from tests.hub.world import World

TEMPLATE = Ref("ResourceClaimTemplate", "default", "one-gpu")
CLAIMS = {"resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": "one-gpu"}]}


def claiming(name="job", pods=1):
    return b.job(name, pods, pod=b.asking({"cpu": 1}, **CLAIMS))


def with_devices(*objects):
    world = World(a=[b.node(gpus=0)])
    world.members["a"].fixtures[TEMPLATE] = ""
    world.apply(*objects)
    return world


@pytest.mark.parametrize("job", [claiming(), kinds.tfjob(gpus=0, pod=CLAIMS)])
def test_it_waits_for_a_cluster_that_can_serve_its_claim(job):
    world = kinds.KindWorld(a=[b.node(gpus=0)], b=[b.node(gpus=0)])
    world.members["b"].fixtures[TEMPLATE] = "needs devices"
    world.settle()
    world.apply(job)
    assert {cluster: text for cluster, (text, _) in world.reasons().items()} == {
        "a": "its agent reports no ResourceClaimTemplate one-gpu in namespace default",
        "b": "its ResourceClaimTemplate one-gpu needs devices",
    }
    world.members["b"].fixtures[TEMPLATE] = ""
    world.settle()
    assert world.running().keys() == {"b"}


@pytest.mark.parametrize("accelerator", [b.GPU, "amd.com/gpu"])
def test_a_claim_costs_one_of_each_accelerator_that_the_queue_limits(accelerator):
    queue = b.queue(capability={accelerator: 3, "cpu": 4})
    world = with_devices(queue, claiming("p", pods=2), claiming("q", pods=2))
    assert (world.phase("p"), world.why("q")["message"]) == (
        "Running",
        f"needs 2 more {accelerator} from queue default, which uses 2 of its 3",
    )
    assert PendingStatus(world.scheduler).queue_status("default")["allocated"][accelerator] == "2"
    world.finish("p")
    assert world.phase("q") == "Running"


def test_a_claim_beside_a_request_for_gpus_costs_nothing_more():
    """That is how a pod joins an NVLink domain."""
    world = World(b.queue(gpus=8), a=1)
    world.members["a"].fixtures[TEMPLATE] = ""
    world.apply(b.job(pod=CLAIMS))
    assert world.running() == {"a": 1}


def test_a_plan_on_a_fleet_file_keeps_it_off_clusters_without_accelerators():
    clusters = [
        {"name": "cpu", "nodes": [{"resources": {"cpu": 8}}]},
        {"name": "gpu", "nodes": [{"resources": {"cpu": 64, b.GPU: 8}}]},
    ]
    state = state_of(Fleet.model_validate({"clusters": clusters}))
    [planned] = preview(Scheduler(state), [World().checked(claiming())], 0)
    assert [child.cluster for child, _ in planned.children] == ["gpu"]
