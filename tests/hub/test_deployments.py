"""Tests how the hub places and edits Deployments and StatefulSets."""

import pytest

from hyperfed import registry
from hyperfed.kinds.podsets import Ref
from hyperfed_hub.assignments.manifests import rollout_patch
from tests.hub import builders as b
from tests.hub.kinds import KindWorld
from tests.sdk.manifests.kinds import deployment, stateful_set

FAILOVER = {"on_cluster_loss": "Failover", "cluster_loss_timeout": "1m"}


def patched_template(world):
    [child] = world.placement().children.values()
    steps = rollout_patch(world.uids["job"], child, world.state.catalog)
    return next(step["value"] for step in steps if step["path"] == "/spec/template")


def test_scaling_leaves_the_pod_template_as_it_was_created_and_an_edit_replaces_it():
    world = KindWorld(deployment("job"), a=3)
    created = world.manifest()["spec"]["template"]
    world.apply(edited := deployment("job", replicas=3))
    assert (world.running(), patched_template(world)) == ({"a": 3}, created)
    edited["spec"]["template"]["spec"]["containers"][0]["image"] = "new:2"
    world.apply(edited)
    assert patched_template(world)["spec"]["containers"][0]["image"] == "new:2"
    world.apply(edited | {"spec": edited["spec"] | {"replicas": 0}})
    world.wait(3600)
    world.apply(edited)
    assert (world.running(), world.runs()) == ({"a": 3}, [("job", 1)])


@pytest.mark.parametrize(
    ("scheduling", "clusters"), [({}, 2), ({"replicaScheduling": b.AGGREGATED}, 1)]
)
def test_a_policy_copies_it_unless_it_asks_for_a_division(scheduling, clusters):
    policy = b.policy(selector=b.selecting(registry.DEPLOYMENT), **scheduling)
    world = KindWorld(policy, deployment("job", replicas=2), a=2, b=2)
    assert list(world.running().values()) == [2] * clusters


@pytest.mark.parametrize(("build", "moves"), [(deployment, True), (stateful_set, False)])
def test_it_fails_over_unless_it_has_data(build, moves):
    world = KindWorld(a=1, b=2)
    world.members["a"].fixtures[Ref("PersistentVolumeClaim", "default", "data-job-0")] = ""
    world.apply(b.annotated(build("job"), **FAILOVER))
    world.disconnect("a")
    world.wait(1)
    world.wait(600)
    assert ("b" in world.running()) == moves
