"""Replays faults in the handling of hardware, each cut down to its few steps."""

import pytest

from hyperfed import marks
from hyperfed_hub.assignments.manifests import child_manifest
from hyperfed_hub.model.records import Placement
from hyperfed_services.store import format as fmt
from tests.agent.bench import Bench
from tests.agent.objects import CREATE, Work
from tests.hub import builders as b
from tests.hub.kinds import KindWorld
from tests.hub.lifecycle.test_cluster_loss import backup, restore
from tests.hub.placement.test_gpu_types import A100, H100, PRODUCT, SMALL_A100, typed, types
from tests.hub.racks import RACK, racked, racks, with_notes, within
from tests.hub.world import World
from tests.sdk.manifests.kinds import deployment


def sent(world):
    """What the one child's member would get now."""
    [child] = world.placement().children.values()
    return str(child_manifest("uid", child, world.state.catalog)["spec"])


def test_an_adopted_child_keeps_to_its_gpu_type_when_it_is_created_again():
    world = World(typed(b.job(pods=2)), a=[A100, H100, H100])
    restore(world, backup(world)[0], {})
    member = world.members["a"]
    member.delete(next(iter(member.jobs)))
    world.settle()
    assert list(types(world).values()) == [{"H100"}]


def test_a_group_keeps_the_gpu_type_of_an_adopted_child_whose_pods_have_no_nodes_yet():
    world = World(a=[A100, SMALL_A100], b=[H100])
    world.occupy("b", 8)
    world.members["a"].binds = False
    job = typed(b.gang(children=2, minAvailable=1))
    world.apply(job)
    restore(world, backup(world)[0], {})
    world.occupy("b", 0)
    world.apply(b.annotated(job, suspend="false"))
    world.members["a"].binds = True
    world.settle()
    assert types(world) == {"g": {"A100-40GB"}}


def test_an_agent_reports_the_gpu_type_that_a_job_was_given():
    bench, work = Bench(), Work()
    bench.orders(work.order(CREATE), full=True)
    job = bench.objects[work.ref]
    notes = job["metadata"]["annotations"] | {marks.GPU_TYPE: "H100"}
    bench.put(job | {"metadata": job["metadata"] | {"annotations": notes}})
    assert bench.hub.child(work).gpu_type == "H100"


def test_the_rack_of_an_adopted_child_is_learnt_once_its_pods_have_nodes():
    world = racked(a=racks(2, 2))
    world.members["a"].binds = False
    world.apply(b.job(pods=2, **within("rack")))
    placed = world.placement().children["job"].required_nodes
    restore(world, backup(world)[0], {})
    [job] = world.members["a"].jobs.values()
    job.pods["worker"] = ["a-0", "a-1"]
    world.settle()
    assert world.placement().children["job"].required_nodes == placed
    assert RACK in sent(world)


@pytest.mark.parametrize("bound", [True, False])
def test_an_adopted_deployment_is_not_rolled_out_without_its_affinity(bound):
    def version(image):
        obj = deployment("job")
        obj["spec"] = with_notes(obj["spec"], required_topology=RACK)
        obj["spec"]["template"]["metadata"]["labels"] = {"app": "job"}
        [container] = obj["spec"]["template"]["spec"]["containers"]
        container |= {"image": image, "resources": {"limits": {b.GPU: 1}}}
        return typed(obj)

    world = KindWorld(a=[b.node(labels={**H100.labels, RACK: "r0"})])
    world.members["a"].binds = bound
    world.apply(version("old"))
    uid = world.uids["job"]
    world.stored = {uid: fmt.encode_placement(Placement(uid, "default"))}
    world.records = {uid: Placement(uid, "default")}
    world.restart()
    world.settle()
    world.apply(version("new"))
    assert [word for word in ("new", RACK, PRODUCT) if word not in sent(world)] == []
    assert len(world.runs()) == (1 if bound else 2)


def test_a_partition_keeps_its_rack_if_it_is_added_again_before_its_pods_have_gone():
    def job(pods):
        workers = b.task(replicas=pods, gpus=8)
        workers = with_notes(workers, slice_required_topology=RACK, slice_size=2)
        return b.vcjob(workers, name="job", minAvailable=2)

    def second_rack():
        return world.placement().children["job"].partitions["worker"].domain_of(1)

    world = racked(job(4), a=racks(2, 2, 2))
    before = second_rack()
    world.members["a"].speaks = False
    world.apply(job(2))
    world.apply(job(4))
    assert (world.placement().children["job"].revision, second_rack()) == (2, before)
