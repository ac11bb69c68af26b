"""Replays faults in the handling of hardware, each cut down to its few steps."""

import pytest

from hyperfed import marks
from hyperfed.dra.objects import read_class, read_slice
from hyperfed.pods import amounts
from hyperfed.v1 import member_pb2 as pb
from hyperfed_agent.core.cluster.devices import read_claim
from hyperfed_agent.core.model import Ref
from hyperfed_hub.assignments.manifests import child_manifest
from hyperfed_hub.model.records import Placement
from hyperfed_hub.model.reports import TaskReport
from hyperfed_services.store import format as fmt
from tests.agent.bench import Bench
from tests.agent.objects import CREATE, Work
from tests.hub import builders as b
from tests.hub import devices as d
from tests.hub.kinds import KindWorld
from tests.hub.lifecycle.test_cluster_loss import backup, restore
from tests.hub.placement.test_gpu_types import A100, H100, PRODUCT, SMALL_A100, typed, types
from tests.hub.racks import RACK, partitioned, racked, racks, with_notes, within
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


@pytest.mark.parametrize("fields", [{}, {"adminAccess": True}])
def test_an_agent_says_that_it_has_seen_a_pod_bound_but_not_its_claim(fields):
    bench, work = Bench(), Work()
    devices = bench.core.devices
    bench.core.node_changed(None, pb.Node(name="n1", ready=True))
    devices.tracker.class_changed(None, read_class(d.classes()[0]))
    devices.tracker.slice_changed(None, read_slice(d.resource_slice("n1", d.gpus())))
    devices.watches_changed("")
    bench.orders(work.order(CREATE), full=True)
    pod = bench.objects[bench.pod(work, 0, uid="u")]
    claims = [{"name": "gpus", "resourceClaimTemplateName": "gpus"}]
    bench.put(pod | {"spec": pod["spec"] | {"resourceClaims": claims}})
    assert [task.unallocated for task in bench.hub.child(work).tasks] == [1]
    claim = d.allocated("n1", 0, 1, **fields)
    claim["status"]["reservedFor"] = [{"uid": "u"}]
    devices.claim_changed(None, read_claim(Ref(d.API, "ResourceClaim"), claim))
    bench.settle()
    assert [task.unallocated for task in bench.hub.child(work).tasks] == [0]


def test_the_devices_of_a_bound_pod_stay_reserved_until_its_claim_is_reported():
    template = d.template(d.choice(8))
    world = d.DeviceWorld(template).add("a", d.gpus())
    world.apply(b.job(pod=d.pod_with(template)))
    [job] = world.members["a"].jobs.values()
    job.tasks["worker"] = TaskReport("worker", pending=1, bound=1, unallocated=1)
    world.settle()
    world.apply(b.job("other", pod=d.pod_with(template)))
    assert world.reason("other").endswith("the most free is 0")


def lose_the_nodes(world, job):
    """Another tenant takes the nodes of a job that the hub has just placed."""
    member = world.members["a"]
    member.binds = False
    world.apply(b.annotated(job, start_timeout="1m"))
    [hosts] = world.placement().children["job"].hosts
    member.tenants = {host: amounts({b.GPU: 8}) for host in hosts}
    member.binds = True
    for _ in range(30):
        world.wait(10)


@pytest.mark.parametrize("need", ["rack", "partition", "type"])
def test_a_job_that_cannot_start_where_it_is_held_moves_within_its_cluster(need):
    job = {
        "rack": b.job(pods=2, **within("rack")),
        "partition": b.vcjob(b.task(replicas=2, gpus=8) | partitioned(1, 2), name="job"),
        "type": typed(b.job(pods=2)),
    }[need]
    world = racked(a=[H100, H100, A100, A100] if need == "type" else racks(2, 2))
    member = world.members["a"]
    # These members ignore gates, so only the second attempt may bind.
    member._bind = lambda each, bind=member._bind: each.child.attempt > 1 and bind(each)
    lose_the_nodes(world, job)
    assert (world.running(), world.placement().children["job"].attempt) == ({"a": 2}, 2)


def test_a_job_that_waits_in_its_member_for_another_reason_stays_in_its_rack():
    world = racked(a=racks(2, 2))
    world.members["a"].binds = False
    world.apply(b.annotated(b.job(pods=2, **within("rack")), start_timeout="1m"))
    for _ in range(30):
        world.wait(10)
    assert len(world.runs()) == 1
