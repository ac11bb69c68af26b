import pytest

from hyperfed_sandbox.standin.volcano import pod_admission
from hyperfed_sandbox.standin.volcano.admission import check_new, check_update, with_defaults
from tests.sandbox.builders import pod_spec, task, vcjob

OPEN = {"status": {"state": "Open"}}
QUEUES = {
    "root": OPEN,
    "default": OPEN,
    "top": OPEN,
    "new": {"spec": {"parent": "top"}},
    "shut": {"status": {"state": "Closed"}},
}
TIERS = {"highestTierAllowed": 1, "highestTierName": "rack"}
PAIRS = {"totalPartitions": 2, "partitionSize": 2}
FEWEST, MOST = pod_admission.BUDGETS


def policies(*triggers, action="AbortJob"):
    return vcjob(policies=[{"action": action, **trigger} for trigger in triggers])


def after(name, other):
    return task(name, dependsOn={"name": [other]})


def stored(job):
    return job | {"spec": with_defaults(job["spec"])}


def test_defaults_fill_in_what_is_missing_and_keep_a_tasks_zero():
    spec = with_defaults(vcjob(task("", 3), task(minAvailable=0), plugins={"mpi": []})["spec"])
    assert [(t["name"], t["minAvailable"]) for t in spec["tasks"]] == [
        ("default0", 3),
        ("worker", 0),
    ]
    assert (spec["minAvailable"], spec["queue"], spec["schedulerName"]) == (3, "default", "volcano")
    assert sorted(spec["plugins"]) == ["mpi", "ssh", "svc"]


@pytest.mark.parametrize(
    ("job", "fault"),
    [
        (vcjob(queue="none"), "unable to find job queue"),
        (vcjob(queue="shut"), "shut is Closed"),
        (vcjob(queue="new"), "new is without a state"),
        (vcjob(queue="top"), "leaf queue"),
        (vcjob(queue="root"), "leaf queue"),
        (vcjob(plugins={"mpi": ["--master", "boss"]}), "master task boss"),
        (policies({}), "either events or an exitCode"),
        (policies({"event": "PodFailed", "exitCode": 1}), "either events or an exitCode"),
        (policies({"exitCode": 0}), "can't be 0"),
        (policies({"event": "PodRunning"}), "not an event"),
        (policies({"event": "PodFailed"}, action="SyncJob"), "not an action"),
        (policies({"event": "PodFailed"}, {"events": ["PodFailed"]}), "same event"),
        (policies({"events": ["*", "PodFailed"]}), "no other"),
        (vcjob(volumes=[{"mountPath": "/a"}]), "either a volumeClaim"),
        (vcjob(volumes=[{"mountPath": "/a", "volumeClaimName": "c"}] * 2), "of its own"),
        (vcjob(after("a", "b"), after("b", "a")), "cycle"),
        (vcjob(after("a", "b")), "names no task: b"),
        (vcjob(task(partitionPolicy=PAIRS)), "totalPartitions times"),
        (
            vcjob(task("w", 4, minAvailable=3, partitionPolicy=PAIRS | {"minPartitions": 1})),
            "minPartitions times",
        ),
        (vcjob(networkTopology=TIERS), "both highestTierAllowed"),
        (vcjob(task(spec={"containers": [{}]}, topologyPolicy="restricted")), "whole CPUs"),
        (vcjob(tasks=[]), "needs a task"),
        (vcjob(task(), task()), "same name"),
        (vcjob(minAvailable=3), "total replicas"),
        (vcjob(task(minAvailable=3), minAvailable=1), "in task worker"),
        (vcjob(name="x" * 55), "more than 63"),
        (vcjob(plugins={"magic": []}), "plugin: magic"),
    ],
)
def test_a_new_job_is_refused(job, fault):
    [found] = check_new(stored(job), QUEUES)
    assert fault in found


@pytest.mark.parametrize(
    ("new", "allowed"),
    [
        (stored(vcjob(task(replicas=5), priorityClassName="high")), True),
        (stored(vcjob(minAvailable=3)), False),
        (stored(vcjob(task(spec=pod_spec(2)))), False),
        (stored(vcjob(task(), task("more"))), False),
        (stored(vcjob(queue="other")), False),
        (vcjob(), False),
    ],
)
def test_an_update_may_change_only_sizes_and_priority(new, allowed):
    assert (check_update(stored(vcjob()), new) == []) == allowed


@pytest.mark.parametrize(
    ("spec", "fault"),
    [
        ({"queue": "none"}, "unable to find PodGroup queue"),
        ({"queue": "new"}, "new is without a state"),
        ({"subGroupPolicy": [{"networkTopology": TIERS}]}, "both highestTierAllowed"),
    ],
)
def test_a_pod_group_is_refused(spec, fault):
    [found] = pod_admission.check_group({"spec": spec}, QUEUES)
    assert fault in found


@pytest.mark.parametrize(("asked", "given"), [("default", "lab"), ("other", "other")])
def test_a_namespace_names_the_queue_of_pod_groups_that_name_none(asked, given):
    namespace = {"metadata": {"annotations": {"scheduling.volcano.sh/queue-name": "lab"}}}
    assert pod_admission.group_defaults({"spec": {"queue": asked}}, namespace) == {"queue": given}


@pytest.mark.parametrize(
    ("budget", "allowed"),
    [
        ({FEWEST: "2"}, True),
        ({MOST: "99%"}, True),
        ({FEWEST: "0"}, False),
        ({MOST: "100%"}, False),
        ({FEWEST: "1", MOST: "1"}, False),
    ],
)
def test_a_pod_has_at_most_one_sound_disruption_budget(budget, allowed):
    pod = {"metadata": {"annotations": budget}, "spec": {"schedulerName": "volcano"}}
    assert (pod_admission.check_pod(pod) == []) == allowed
