"""Tests the word that stands for a pod's state in `get pods`."""

import pytest

from hyperfed.listings import Pod

RUNS = {"state": {"running": {}}, "ready": True, "started": True, "restartCount": 1}


def waits(reason):
    return {"state": {"waiting": {"reason": reason}}}


def ended(reason, code):
    return {"state": {"terminated": {"reason": reason, "exitCode": code}}}


@pytest.mark.parametrize(
    ("phase", "init", "sidecar", "main", "expected"),
    [
        ("Pending", RUNS, waits("PodInitializing"), {}, ("Init:0/2", 0, 1)),
        ("Pending", waits("ErrImagePull"), {}, {}, ("Init:ErrImagePull", 0, 0)),
        ("Pending", ended("Completed", 0), RUNS, waits("ErrImagePull"), ("ErrImagePull", 1, 1)),
        ("Running", ended("Completed", 0), RUNS, RUNS, ("Running", 2, 2)),
        ("Failed", ended("Error", 1), {}, {}, ("Init:Error", 0, 0)),
        ("Failed", ended("Completed", 0), ended("Error", 143), ended("", 3), ("ExitCode:3", 0, 0)),
        ("Succeeded", *[ended("Completed", 0)] * 3, ("Completed", 0, 0)),
    ],
)
def test_a_pod_has_the_status_of_what_holds_it_up(phase, init, sidecar, main, expected):
    inits = [{"name": "init"}, {"name": "sidecar", "restartPolicy": "Always"}]
    status = {
        "phase": phase,
        "initContainerStatuses": [inits[0] | init, inits[1] | sidecar],
        "containerStatuses": [{"name": "main"} | main],
    }
    metadata = {"name": "p", "namespace": "n", "creationTimestamp": "2030-01-01T00:00:00Z"}
    spec = {"initContainers": inits, "containers": [{"name": "main"}]}
    own = dict.fromkeys(("job", "cluster", "child", "attempt", "task"), "")
    pod = Pod.of(own | {"metadata": metadata, "spec": spec, "status": status})
    assert (pod.status, pod.ready, pod.restarts, pod.containers) == (*expected, 2)
