"""Tests Volcano's admission rules."""

import pytest

from tests.sdk.manifests.builders import fault, task, vcjob, warnings


def policies(*triggers):
    return vcjob(policies=[{"action": "RestartJob", **trigger} for trigger in triggers])


def after(*names):
    return {"name": list(names)}


HALVES = {"totalPartitions": 2, "partitionSize": 2}
CLAIM = {"mountPath": "/data", "volumeClaimName": "data"}
REFUSED = [
    (vcjob(tasks=[]), "spec.tasks: must not be empty"),
    (vcjob(task(), task()), "tasks[1].name: 'worker' is used twice"),
    (vcjob(task("default1"), task(None)), "'default1' is used twice"),
    (vcjob(task(replicas=-1)), "must be at least 0"),
    (vcjob(task(replicas=True)), "must be a whole number, not a boolean"),
    (vcjob(task(minAvailable=3)), "more than the task's 2 replicas"),
    (vcjob(minAvailable=3), "more than the 2 pods"),
    (vcjob(minSuccess=0), "must be at least 1"),
    (vcjob(queue="root"), "takes no jobs"),
    (vcjob(task(dependsOn=after("workers"))), "did you mean worker?"),
    (vcjob(task("a", dependsOn=after("b")), task("b", dependsOn=after("a"))), "a -> b -> a"),
    (vcjob(task(partitionPolicy=HALVES)), "replicas: must be 4"),
    (
        vcjob(task(replicas=4, minAvailable=3, partitionPolicy=HALVES | {"minPartitions": 1})),
        "minAvailable: must be 2",
    ),
    (vcjob(task(topologyPolicy="restricted")), "needs whole CPUs"),
    (vcjob(networkTopology={"highestTierAllowed": 1, "highestTierName": "a"}), "not both"),
    (vcjob(plugins={"torch": []}), "did you mean pytorch?"),
    (vcjob(plugins={"mpi": ["--master=boss"]}), "needs its master task, 'boss'"),
    (vcjob(volumes=[{"mountPath": "/data"}]), "exactly one of"),
    (vcjob(volumes=[CLAIM, CLAIM]), "'/data' is used twice"),
    (policies({}), "either events or an exitCode"),
    (policies({"event": "PodFailed", "exitCode": 1}), "either events or an exitCode"),
    (policies({"exitCode": 0}), "0 is not a failure"),
    (policies({"exitCode": 1}, {"exitCode": 1}), "1 is used twice"),
    (policies({"event": "PodFailed"}, {"events": ["PodFailed"]}), "'PodFailed' is used twice"),
    (policies({"event": "*"}, {"event": "PodFailed"}), "beside other events"),
    (policies({"event": "OutOfSync"}), "not 'OutOfSync'"),
    (policies({"event": "*", "action": "Restartjob"}), "did you mean RestartJob?"),
    (policies({"event": "*", "timeout": "5"}), "is not a duration"),
    (vcjob(task(replicas=11), name="a" * 54), "has 54 characters, and at most 53 are allowed"),
    (vcjob(name="a" * 51, volumes=[CLAIM]), "at most 50 are allowed: the volume name"),
    (vcjob() | {"metadata": {"generateName": "a" * 50}}, "has 50 characters, and at most 49"),
    (vcjob(name="a.b", plugins={"svc": []}), "can't have a dot"),
    (vcjob(name="7b", plugins={"pytorch": []}), "must start with a letter"),
]


@pytest.mark.parametrize(("job", "expected"), REFUSED, ids=[text for _, text in REFUSED])
def test_refused(job, expected):
    assert expected in fault(job)


SERVER = task("ps", pod={"restartPolicy": None})


@pytest.mark.parametrize(
    "job",
    [
        vcjob(task(replicas=10), name="a" * 54),
        vcjob(name="7b.v2"),
        vcjob(minAvailable=0, queue=""),
        vcjob(plugins={"mpi": ["--master", "worker"]}),
        policies({"event": "PodFailed", "events": ["PodFailed"]}),
        vcjob(SERVER, task(policies=[{"event": "TaskCompleted", "action": "CompleteJob"}])),
        vcjob(SERVER, task(), minSuccess=2),
    ],
)
def test_accepted_without_a_word(job):
    assert warnings(job) == []


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        (vcjob(minAvailable=1), "the gang is 1 of 2 pods"),
        (vcjob(task(minAvailable=1)), "the gang is 1 of 2 pods"),
        (vcjob(SERVER), "never finishes"),
        (vcjob(SERVER, task(), minSuccess=3), "never finishes"),
        (vcjob(task(replicas=None)), "the task has no pods"),
    ],
)
def test_warned(job, expected):
    [warning] = warnings(job)
    assert expected in warning
