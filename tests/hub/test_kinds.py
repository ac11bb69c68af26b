"""Kinds other than Volcano's get the same placement, queues, policies, status and recovery."""

import pytest

from hyperfed import marks, registry
from hyperfed.kinds.workload import read_workload
from hyperfed_hub.lifecycle.validation import review_edit
from tests.hub import kinds
from tests.hub.builders import (
    AGGREGATED,
    annotated,
    node,
    only,
    override,
    policy,
    priority_class,
    queue,
    selecting,
    with_metadata,
)
from tests.hub.kinds import (
    SERVED,
    UNDER_VOLCANO,
    KindWorld,
    batch_job,
    jobset,
    pytorchjob,
    ray_cluster,
    tfjob,
)

EVERY_KIND = pytest.mark.parametrize(
    ("build", "pods"),
    [
        (tfjob, 4),
        (pytorchjob, 3),
        (kinds.mpijob, 3),
        (batch_job, 2),
        (jobset, 5),
        (ray_cluster, 3),
        (kinds.ray_job, 4),
        (kinds.leader_worker_set, 6),
        (kinds.pod_clique_set, 4),
    ],
)


def conditions(world):
    return [condition["type"] for condition in world.status()["conditions"]]


@EVERY_KIND
def test_it_goes_whole_to_a_cluster_that_serves_it_and_outlasts_the_hub(build, pods):
    world = KindWorld(a=4, b=1)
    world.serve("a", UNDER_VOLCANO, kinds=())
    world.apply(build())
    assert (world.running(), world.phase()) == ({"b": pods}, "Running")
    world.restart()
    world.wait(3600)
    world.finish()
    assert (world.phase(), world.runs()) == ("Completed", [("job", 1)])


@EVERY_KIND
def test_it_is_recycled_when_its_pods_keep_crashing(build, pods):
    world = KindWorld(build(), a=1)
    world.crash(pods=pods)
    world.wait(599)
    assert world.runs() == [("job", 1)]
    world.wait(2)
    assert (world.runs(), world.running()) == ([("job", 1), ("job", 2)], {"a": pods})


@EVERY_KIND
def test_it_waits_in_the_queue_that_its_label_names(build, pods):
    labelled = with_metadata(build(), labels={"kueue.x-k8s.io/queue-name": "team"})
    world = KindWorld(queue("team", gpus=1), labelled, a=1)
    assert world.runs() == []
    assert "team" in world.why()["message"]
    world.apply(queue("team", gpus=8))
    assert world.running() == {"a": pods}


@EVERY_KIND
def test_an_override_reaches_its_containers(build, pods):
    image = {"component": "Registry", "operator": "replace", "value": "mirror.example"}
    world = KindWorld(override(imageOverrider=[image]), build(), a=1)
    text = str(world.manifest())
    assert text.count("'mirror.example/train:1'") == str(build()).count("'train:1'") > 0


def test_a_gang_that_fits_only_across_clusters_creates_nothing():
    world = KindWorld(pytorchjob(gpus=8), a=1, b=2)
    assert world.runs() == []
    assert {never for _, never in world.reasons().values()} == {True}


def test_a_policy_that_divides_leaves_it_whole():
    rule = policy(
        selector=selecting(registry.TFJOB),
        clusterAffinity=only("b", "c"),
        replicaScheduling=AGGREGATED,
    )
    [(cluster, pods)] = KindWorld(rule, tfjob(), a=1, b=1, c=1).running().items()
    assert (cluster in "bc", pods) == (True, 4)


def test_a_cluster_says_which_kind_it_lacks_and_takes_the_job_once_it_has_it():
    world = KindWorld(a=1, b=1)
    world.serve("a", UNDER_VOLCANO, kinds=())
    world.apply(kinds.mpijob() | {"apiVersion": "kubeflow.org/v2beta1"})
    reasons = world.reasons()
    assert reasons["a"][0].startswith("doesn't serve kubeflow.org/v2beta1/MPIJob; is Kubeflow's")
    assert reasons["b"][0].endswith("v2beta1/MPIJob, only kubeflow.org/v1/MPIJob")
    assert world.why()["message"].endswith(": no cluster serves kubeflow.org/v2beta1/MPIJob")
    world.serve("b", UNDER_VOLCANO, kinds=SERVED | {"kubeflow.org/v2beta1/MPIJob"})
    assert world.running() == {"b": 3}


def test_the_priority_class_of_a_scheduling_policy_orders_the_queue():
    world = KindWorld(priority_class("high", 9, preemptionPolicy="Never"), tfjob("first", 8), a=1)
    world.apply(tfjob("older", 8), tfjob("urgent", 8, priorityClass="high"))
    world.finish("first")
    assert (world.running("urgent"), world.runs("older")) == ({"a": 9}, [])


def test_success_frees_the_quota_although_a_parameter_server_runs_on():
    world = KindWorld(queue(gpus=3), tfjob(), tfjob("next"), a=1)
    world.show("ps", bound=1)
    world.members["a"].binds = True
    assert world.runs("next") == []
    world.finish()
    assert conditions(world) == ["Completed", "Succeeded"]
    assert world.status()["replicaStatuses"] == {"Worker": {"succeeded": 3}, "PS": {}}
    assert world.running("next") == {"a": 4}


def test_a_status_has_the_kinds_own_counts_also_while_the_cluster_is_silent():
    world = KindWorld(tfjob(), batch_job("batch"), a=1)
    counts = {"Worker": {"active": 3}, "PS": {"active": 1}}
    for _ in ("heard", "after a restart, unheard"):
        assert (world.status()["replicaStatuses"], world.status("batch")["active"]) == (counts, 2)
        world.disconnect("a")
        world.restart()


@pytest.mark.parametrize(
    ("phase", "types"), [("Completed", ["Completed", "Complete"]), ("Failed", ["Failed"])]
)
def test_a_batch_job_ends_in_its_own_words(phase, types):
    world = KindWorld(batch_job(), a=1)
    world.finish(phase=phase)
    assert conditions(world) == types
    assert "active" not in world.status()
    assert world.runs() == [("job", 1)]


def test_a_status_counts_pods_that_are_reported_before_the_record_follows():
    world = KindWorld(a=1)
    world.put(batch_job())
    while not world.attempts():
        world.decide()
        world.exchange("a")
    assert (world.phase(), world.status()["active"]) == ("Running", 2)


def test_the_hub_applies_suspend_and_the_ttl_itself():
    world = KindWorld(tfjob(run={"suspend": True, "ttlSecondsAfterFinished": 60}), a=1)
    assert (world.phase(), world.runs()) == ("Suspended", [])
    world.apply(tfjob(run={"suspend": False, "ttlSecondsAfterFinished": 60}))
    assert list(world.manifest()["spec"]["runPolicy"]) == ["schedulingPolicy"]
    world.finish()
    counts = world.status()["replicaStatuses"]
    world.wait(61)
    assert (world.attempts(), world.phase()) == ([], "Completed")
    assert world.status()["replicaStatuses"] == counts


def test_a_job_written_suspended_for_kueue_starts():
    job = with_metadata(batch_job(suspend=True), labels={"kueue.x-k8s.io/queue-name": "team"})
    world = KindWorld(job, a=1)
    assert world.running() == {"a": 2}
    assert "suspend" not in world.manifest()["spec"]


def test_pods_are_marked_with_their_attempt_and_part():
    world = KindWorld(jobset(), a=1)
    for item in world.manifest()["spec"]["replicatedJobs"]:
        metadata = item["template"]["spec"]["template"]["metadata"]
        assert metadata["labels"] == {
            marks.POD_OWNER: marks.owner_label(world.uids["job"], "job", 1),
            marks.MANAGED: "true",
        }
        assert metadata["annotations"] == {marks.POD_TASK: item["name"]}


@pytest.mark.parametrize("given", [None, False])
def test_a_ray_job_gives_its_cluster_up_unless_it_says_otherwise(given):
    spec = {} if given is None else {"shutdownAfterJobFinishes": given}
    sent = KindWorld(kinds.ray_job(**spec), a=1).manifest()["spec"]
    assert sent["shutdownAfterJobFinishes"] is (given is None)


@pytest.mark.parametrize(
    ("job", "task", "gap", "last"),
    [
        (batch_job(parallelism=8, completions=16), "main", {"succeeded": 8}, 16),
        (batch_job(parallelism=8, completions=8), "main", {"failed": 8}, 8),
        (jobset(parallelism=4, completions=12), "train", {"succeeded": 16}, 24),
    ],
    ids=["between two waves", "before a retry", "in a JobSet"],
)
def test_room_is_kept_for_the_pods_that_are_still_to_come(job, task, gap, last):
    world = KindWorld(job, batch_job("next", parallelism=1), a=1)
    world.show(task, **gap)
    assert world.runs("next") == []
    world.show(task, succeeded=last - 1, bound=1)
    assert world.runs("next") == [("next", 1)]


@pytest.mark.parametrize(
    ("job", "task"),
    [
        (jobset(after="Complete"), "train"),
        (kinds.mpijob(), "launcher"),
        (kinds.ray_job(), "submitter"),
    ],
    ids=["dependsOn", "launcher", "submitter"],
)
def test_a_part_that_comes_later_is_no_late_start(job, task):
    world = KindWorld(a=1, b=1)
    for member in world.members.values():
        member.binds = False
    world.apply(job)
    world.show(task)
    [child] = world.placement().children.values()
    for name, pods, _ in child.template.pod_sets():
        if name != task:
            world.show(name, bound=pods)
    world.wait(3600)
    assert world.runs() == [("job", 1)]
    world.show(task, pending=1)
    world.wait(601)
    assert world.placement().gang.restarts == 1


@pytest.mark.parametrize(
    ("job", "task", "least"),
    [
        (ray_cluster(replicas=4, minReplicas=2, maxReplicas=8), "gpu", 2),
        (pytorchjob(workers=4, elasticPolicy={"minReplicas": 2, "maxReplicas": 4}), "worker", 2),
        (tfjob(minAvailable=3), "worker", 2),
        (kinds.leader_worker_set(replicas=3), "worker", 2),
        (kinds.pod_clique_set(minAvailable=3), "decode", 3),
    ],
    ids=["Ray", "elastic PyTorch", "minAvailable", "one group of three", "Grove"],
)
def test_it_is_left_alone_down_to_its_own_minimum(job, task, least):
    world = KindWorld(job, a=1)
    world.show(task, bound=least)
    world.wait(3600)
    assert world.placement().gang.restarts == 0
    world.show(task, bound=least - 1)
    world.wait(601)
    assert world.placement().gang.restarts == 1


def test_a_job_whose_last_pods_are_fewer_is_well():
    world = KindWorld(batch_job(parallelism=4), a=1)
    world.show("main", bound=1)
    world.wait(3600)
    assert world.runs() == [("job", 1)]


def test_a_job_that_never_starts_moves_on():
    world = KindWorld(a=1, b=2)
    world.members["a"].binds = False
    world.apply(tfjob())
    assert list(world.manifests()) == ["a"]
    world.wait(601)
    assert world.running() == {"b": 4}


def test_an_elastic_job_is_admitted_at_its_minimum_only_on_request():
    job = pytorchjob(workers=7, elasticPolicy={"minReplicas": 2, "maxReplicas": 7})
    world = KindWorld(job, a=[node(4)])
    assert world.runs() == []
    world.apply(annotated(job, elastic="true"))
    assert world.runs() == [("job", 1)]
    assert world.companions()[0]["spec"]["minMember"] == 3


@pytest.mark.parametrize(
    ("small", "large", "pods"),
    [
        (batch_job(), batch_job(parallelism=6), 6),
        (ray_cluster(), ray_cluster(replicas=6), 7),
        (kinds.leader_worker_set(), kinds.leader_worker_set(replicas=3), 9),
    ],
)
def test_it_grows_in_place_once_there_is_room(small, large, pods):
    world = KindWorld(small, a=1)
    before = world.running()
    world.occupy("a", 4)
    world.apply(large)
    assert world.running() == before
    world.occupy("a", 0)
    assert (world.running(), world.runs()) == ({"a": pods}, [("job", 1)])


def test_an_edit_that_would_restart_it_is_named():
    world = KindWorld(tfjob(), a=1)
    [(old, _)] = [pair for ref, pair in world.objects.items() if ref.name == "job"]
    new = world.checked(tfjob(workers=4))
    [problem] = review_edit(old, new, read_workload(new), world.placement(), restart=False)
    assert problem.path == "spec.tfReplicaSpecs.Worker.replicas"
