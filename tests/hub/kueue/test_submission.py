"""The hub labels a child for one of its member's LocalQueues, or says why it can't."""

import pytest

from hyperfed import registry
from hyperfed.fleet import load_fleet
from hyperfed.kinds.podsets import Ref
from hyperfed.kinds.trainjob.runtimes import TRAINJOB_CRD, summary_of
from hyperfed.kueue import fixtures
from hyperfed.kueue.children import MIN_PARALLELISM, PRIORITY_LABEL, QUEUE_LABEL
from hyperfed.manifests import check
from hyperfed_hub.assignments.manifests import child_patch
from hyperfed_hub.dryrun.plan import preview, state_of
from hyperfed_hub.model.changelog import EventKind
from hyperfed_hub.policy.catalog import ref_of
from hyperfed_hub.scheduler.scheduler import Scheduler
from tests.hub import builders as b
from tests.hub import kinds as k
from tests.hub.kueue.world import KueueWorld, cluster_queue
from tests.sdk.manifests.trainjobs import runtime, step, trainjob
from tests.support import ROOT


def with_queues(*names, **fields):
    world = KueueWorld()
    local = [name if "/" in name else f"default/{name}" for name in names]
    world.add_kueue("a", 2, cluster_queue(localQueues=local), **fields)
    return world


def labelled(queue, job=None):
    return b.with_metadata(job or k.batch_job(), labels={QUEUE_LABEL: queue})


@pytest.mark.parametrize(
    ("job", "has", "gets"),
    [
        (labelled("own"), ["default", "own"], "own"),
        (labelled("own"), ["default", "other"], "default"),
        (k.tfjob(queue="lab"), ["default", "lab"], "lab"),
        (k.batch_job(), ["default", "other"], "default"),
        (k.batch_job(), ["only"], "only"),
    ],
)
def test_the_local_queue_is_its_own_or_else_a_default(job, has, gets):
    world = with_queues(*has)
    world.apply(job)
    assert world.manifest()["metadata"]["labels"][QUEUE_LABEL] == gets
    assert world.phase() == "Running"


@pytest.mark.parametrize(
    ("job", "has", "reason"),
    [
        (labelled("own"), ["only"], "no LocalQueue own or default in namespace default, only only"),
        (k.batch_job(), ["x", "y"], "no LocalQueue default in namespace default, only x, y"),
        (k.batch_job(), ["lab/x"], "no LocalQueue default in namespace default; create one"),
    ],
)
def test_without_a_local_queue_it_waits_on_the_hub_until_there_is_one(job, has, reason):
    world = with_queues(*has)
    world.apply(job)
    assert world.runs() == []
    assert reason in world.reasons()["a"][0]
    world.members["a"].set_up(cluster_queue())
    world.settle()
    assert world.running() == {"a": 2}


def test_it_starts_when_a_second_cluster_gets_the_local_queue_of_a_full_one():
    world = with_queues("default")
    world.tenants_use("a", 8)
    member = world.add_kueue("b", 1, cluster_queue(localQueues=[]))
    world.add_kueue("c", 1, cluster_queue(localQueues=[]))
    world.apply(k.batch_job())
    assert world.runs() == []
    member.set_up(cluster_queue())
    world.settle()
    assert world.running() == {"b": 2}


def test_without_kueue_a_waiting_batch_job_is_not_tried_again_at_every_event():
    world = k.KindWorld(a=1, b=1)
    world.apply(k.batch_job(parallelism=9))
    world.state.changelog.rules.note("b", EventKind.MEMBER_OBJECTS)
    world.scheduler.pending.requeue()
    assert not world.scheduler.pending.active


def test_the_members_queue_does_not_change_the_hubs():
    world = with_queues("default")
    world.apply(b.queue("own", gpus=2), labelled("own"))
    assert k.used_gpus(world, "own") == 2
    assert "Adapted: job: in a, there is no LocalQueue own, so it uses default" in world.events()


def test_an_edit_leaves_the_labels_that_kueue_has_got():
    world = with_queues("default")
    job = b.with_metadata(labelled("own"), annotations={MIN_PARALLELISM: "1"})
    job["metadata"]["labels"][PRIORITY_LABEL] = "unknown-there"
    world.apply(job)
    metadata = world.manifest()["metadata"]
    assert MIN_PARALLELISM not in metadata["annotations"]
    assert PRIORITY_LABEL not in metadata["labels"]
    world.members["a"].set_up(cluster_queue(localQueues=["default/default", "default/own"]))
    job["metadata"]["labels"]["note"] = "edited"
    world.apply(job)
    patch = child_patch(world.placement().children["job"])
    assert [op["value"] for op in patch if "kueue.x-k8s.io" in op["path"]] == ["default"]
    assert world.runs() == [("job", 1)]


def test_a_priority_class_that_the_member_has_is_kept():
    world = with_queues("default")
    world.members["a"].fixtures[Ref(fixtures.PRIORITY_CLASS, "", "high")] = ""
    world.apply(b.with_metadata(k.batch_job(), labels={PRIORITY_LABEL: "high"}))
    assert world.manifest()["metadata"]["labels"][PRIORITY_LABEL] == "high"


@pytest.mark.parametrize("gang_schedulers", [(), (k.UNDER_VOLCANO,)])
def test_a_kubeflow_job_needs_no_gang_scheduler_and_gets_no_pod_group(gang_schedulers):
    world = with_queues("default")
    world.serve("a", *gang_schedulers)
    world.apply(k.pytorchjob())
    assert (world.running(), world.companions()) == ({"a": 3}, [])


@pytest.mark.parametrize(("there", "named"), [((), None), ((k.UNDER_VOLCANO,), "volcano")])
def test_pods_name_volcano_only_where_it_is(there, named):
    world = with_queues("default")
    world.serve("a", *there)
    world.apply(k.tfjob(pod={"schedulerName": "volcano"}))
    pod = world.manifest()["spec"]["tfReplicaSpecs"]["Worker"]["template"]["spec"]
    assert (pod.get("schedulerName"), len(world.companions())) == (named, len(there))


def test_a_kind_that_kueue_leaves_alone_is_placed_as_without_kueue():
    world = with_queues("default", integrations=["TFJob"])
    world.apply(k.batch_job(parallelism=12), k.pytorchjob("torch"))
    assert QUEUE_LABEL not in world.manifest()["metadata"]["labels"]
    assert world.running() == {"a": 12}
    assert "has no gang scheduler" in world.reasons("torch")["a"][0]


def test_a_vcjob_is_told_that_kueue_cannot_run_it():
    world = with_queues("default")
    world.apply(b.job())
    assert "it runs Kueue, which can't queue Volcano's Job" in world.reasons()["a"][0]


def test_an_agent_that_cannot_read_the_queues_gets_only_the_other_kinds():
    world = with_queues("default")
    world.members["a"].fixtures[Ref(fixtures.INSTALLATION, "", "")] = "its agent can't read it"
    world.serve("a", k.UNDER_VOLCANO)
    world.apply(k.batch_job(), b.job("volcano"))
    assert world.reasons()["a"][0] == "runs Kueue, but its agent can't read it"
    assert world.running("volcano") == {"a": 1}


def test_a_malformed_report_lets_no_job_past():
    world = with_queues("default")
    member = world.members["a"]
    member.contents = member.contents | {Ref("ClusterQueue", "", "team"): '{"resourceGroups":[1]}'}
    world.apply(k.batch_job())
    assert "report of ClusterQueue team is malformed" in world.reasons()["a"][0]


def test_a_trainjob_is_queued_with_the_size_that_its_runtime_gives_it():
    world, own = KueueWorld(), runtime(step(gpus=8), nodes=2)
    member = world.add_kueue("a", 4)
    member.admits = False
    found = {TRAINJOB_CRD: "3", ref_of(world.checked(own)): summary_of(own)}
    member.fixtures |= dict.fromkeys(found, "")
    member.contents = member.contents | found
    world.apply(trainjob())
    assert "needs 16 nvidia.com/gpu of flavor default" in world.reasons()["a"][0]
    member.set_up(cluster_queue(16))
    world.settle()
    assert world.manifest()["metadata"]["labels"][QUEUE_LABEL] == "default"
    assert not any("one by one" in event for event in world.events())


@pytest.mark.parametrize("kind", [registry.DEPLOYMENT, registry.STATEFUL_SET])
def test_a_service_is_queued_and_counted_too(kind):
    world, labels = with_queues("default"), {"app": "serve"}
    world.members["a"].admits = False
    pods = k.pods() | {"metadata": {"labels": labels}}
    spec = {"replicas": 5, "selector": {"matchLabels": labels}, "template": pods}
    world.apply(*(b.manifest(kind, name, spec=spec) for name in ("job", "second")))
    assert world.manifest()["metadata"]["labels"][QUEUE_LABEL] == "default"
    assert "has 3 available" in world.reasons("second")["a"][0]


def test_a_plan_follows_the_fleet_file():
    state = state_of(load_fleet(ROOT / "examples/sandbox/kueue-fleet.yaml"))
    jobs = [k.batch_job("fits", parallelism=8), k.batch_job("over"), b.job("volcano", gpus=1)]
    plans = preview(Scheduler(state), [check(job)[0] for job in jobs], 0)
    assert [plan.children[0][0].cluster for plan in plans] == ["lyon", "oslo", "oslo"]
