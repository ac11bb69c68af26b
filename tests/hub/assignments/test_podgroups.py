"""A Kubeflow job gets the PodGroup of the cluster that it goes to."""

import pytest

from hyperfed import marks
from hyperfed.kinds.podsets import Ref
from tests.hub.builders import GPU, node, override, priority_class, queue, with_metadata
from tests.hub.kinds import (
    UNDER_LEGACY,
    UNDER_PLUGINS,
    UNDER_VOLCANO,
    KindWorld,
    batch_job,
    mpijob,
    tfjob,
)

GANG = {"minMember": 4, "minResources": {"cpu": "4", GPU: "3"}}
SCHEDULERS = [UNDER_VOLCANO, UNDER_PLUGINS, UNDER_LEGACY]


def under(scheduler, *objects, nodes=1):
    world = KindWorld(a=nodes)
    world.serve("a", *filter(None, [scheduler]))
    world.apply(*objects)
    return world


def templates(world):
    return [role["template"] for role in world.manifest()["spec"]["tfReplicaSpecs"].values()]


@pytest.mark.parametrize(
    ("scheduler", "field", "key", "more"),
    [
        (UNDER_VOLCANO, "annotations", "scheduling.k8s.io/group-name", {"queue": "default"}),
        (UNDER_PLUGINS, "labels", "scheduling.x-k8s.io/pod-group", {}),
        (UNDER_LEGACY, "labels", "pod-group.scheduling.sigs.k8s.io", {}),
    ],
)
def test_every_pod_joins_a_group_with_the_jobs_name(scheduler, field, key, more):
    world = under(scheduler, tfjob())
    [group] = world.companions()
    assert (group["apiVersion"], group["metadata"]["name"]) == (scheduler.api_version, "job")
    assert group["metadata"]["annotations"][marks.ATTEMPT] == "1"
    assert group["spec"] == GANG | more
    joined = [(t["metadata"][field][key], t["spec"]["schedulerName"]) for t in templates(world)]
    assert joined == [("job", scheduler.scheduler_name)] * 2


@pytest.mark.parametrize(
    ("scheduler", "own", "adapted"),
    [
        (UNDER_VOLCANO, {"queue": "team", "priorityClassName": "high"}, 1),
        (UNDER_PLUGINS, {"scheduleTimeoutSeconds": 30}, 0),
        (UNDER_LEGACY, {"scheduleTimeoutSeconds": 30}, 0),
    ],
)
def test_a_scheduling_policy_is_honoured(scheduler, own, adapted):
    needed = {"minResources": {"cpu": "2"}}
    job = tfjob(
        minAvailable=2, queue="team", priorityClass="high", scheduleTimeoutSeconds=30, **needed
    )
    world = under(scheduler, queue("team"), priority_class("high", 9), job)
    assert world.companions()[0]["spec"] == {"minMember": 2} | needed | own
    assert sum("scheduleTimeoutSeconds" in event for event in world.events()) == adapted


def test_a_smaller_gang_counts_the_workers_last():
    spec = under(UNDER_PLUGINS, tfjob(minAvailable=2)).companions()[0]["spec"]
    assert spec == {"minMember": 2, "minResources": {"cpu": "2", GPU: "1"}}


def test_only_volcano_needs_the_queue_in_the_member():
    assert under(UNDER_PLUGINS, tfjob(queue="team")).running() == {"a": 4}
    world = under(UNDER_VOLCANO, tfjob(queue="team"))
    assert world.reasons()["a"][0].startswith("has no Queue team")
    world.members["a"].fixtures[Ref("Queue", "", "team")] = ""
    world.settle()
    assert world.running() == {"a": 4}


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_gangs_hold_nothing_until_they_fit_and_then_take_turns(scheduler):
    world = under(scheduler, nodes=[node(4)])
    world.occupy("a", 2)
    world.apply(tfjob(), tfjob("next"))
    assert world.members["a"].jobs == {}
    world.occupy("a", 1)
    assert (world.running(), world.runs("next")) == ({"a": 4}, [])
    world.finish()
    assert world.running("next") == {"a": 4}


def test_of_two_schedulers_the_pods_choose():
    world = KindWorld(a=1)
    world.serve("a", UNDER_VOLCANO, UNDER_PLUGINS)
    world.apply(tfjob(), tfjob("named", pod={"schedulerName": "coscheduler"}))
    versions = [world.companions(name)[0]["apiVersion"] for name in ("job", "named")]
    assert versions == [UNDER_VOLCANO.api_version, UNDER_PLUGINS.api_version]


def test_a_scheduler_that_the_cluster_lacks_gives_way_with_a_warning():
    world = under(UNDER_PLUGINS, tfjob(pod={"schedulerName": "volcano"}))
    assert {t["spec"]["schedulerName"] for t in templates(world)} == {"coscheduler"}
    assert any("in a, schedulerName volcano gives way" in e for e in world.events())


def test_a_job_that_moves_gets_the_other_clusters_group():
    world = KindWorld(tfjob(), a=1)
    world.join("b", 1)
    world.serve("b", UNDER_PLUGINS)
    world.configure("a", draining=True)
    assert world.running() == {"b": 4}
    assert world.companions()[0]["apiVersion"] == UNDER_PLUGINS.api_version
    assert "volcano" not in str(world.manifest())


def test_a_running_job_keeps_its_group_when_the_cluster_changes_schedulers():
    world = under(UNDER_VOLCANO, tfjob())
    before = world.companions()
    world.serve("a", UNDER_PLUGINS)
    world.apply(with_metadata(tfjob(), labels={"team": "x"}))
    assert world.manifest()["metadata"]["labels"]["team"] == "x"
    assert (world.companions(), world.runs()) == (before, [("job", 1)])


def test_without_a_gang_scheduler_it_waits_and_says_why():
    world = under(None, tfjob(), batch_job("batch"))
    assert world.reasons()["a"][0].startswith("has no gang scheduler")
    assert (world.running("batch"), world.companions("batch")) == ({"a": 2}, [])
    world.serve("a", UNDER_LEGACY)
    assert world.running() == {"a": 4}


def test_an_override_lets_it_do_without_one():
    step = {"path": "/spec/runPolicy/schedulingPolicy/minAvailable", "operator": "add", "value": 1}
    world = under(None, override(plaintext=[step]), tfjob(queue="default"))
    assert (world.running(), world.companions()) == ({"a": 4}, [])


def test_workers_do_not_wait_for_a_launcher_that_waits_for_them():
    job = mpijob(launcherCreationPolicy="WaitForWorkersReady") | {
        "apiVersion": "kubeflow.org/v2beta1"
    }
    world = KindWorld(a=1)
    world.serve("a", UNDER_VOLCANO, kinds={"kubeflow.org/v2beta1/MPIJob"})
    world.apply(job)
    assert world.companions()[0]["spec"]["minMember"] == 2
    assert world.manifest()["spec"]["runPolicy"]["schedulingPolicy"]["minAvailable"] == 2


def test_an_operator_that_writes_the_group_anew_finds_its_values_in_the_job():
    job = with_metadata(tfjob(), annotations={"scheduling.volcano.sh/queue-name": "team"})
    world = under(UNDER_VOLCANO, queue("team"), job)
    policy = world.manifest()["spec"]["runPolicy"]["schedulingPolicy"]
    assert policy == {"minAvailable": 4, "minResources": GANG["minResources"], "queue": "team"}
