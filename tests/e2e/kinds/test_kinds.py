"""Workloads other than Volcano's run through the same hub."""

from copy import deepcopy

import pytest

from hyperfed_sandbox.standin.kubeflow.job import FLAVOURS
from hyperfed_sandbox.standin.node.kubelet import EXIT_CODE, RUN_SECONDS
from tests.e2e.builders import batch_job, manifest, pod_template, tfjob, tuned
from tests.e2e.conftest import GANGS
from tests.e2e.gangs import KubeflowGangs, pod_groups
from tests.e2e.member import uid
from tests.peers.programs import (
    FOLDER,
    TRAINING_OPERATOR,
    needs_coscheduling,
    needs_training_operator,
)
from tests.support import ROOT, until

_ANYTHING = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
TRAINER_CRD = manifest(
    "apiextensions.k8s.io/v1",
    "CustomResourceDefinition",
    "trainers.example.com",
    spec={
        "group": "example.com",
        "scope": "Namespaced",
        "names": {"kind": "Trainer", "plural": "trainers"},
        "versions": [{"name": "v1", "served": True, "storage": True, "schema": _ANYTHING}],
    },
)


_COSCHEDULING = (pytest.mark.long, needs_coscheduling)


@needs_training_operator
@pytest.mark.parametrize(
    "scheduler",
    [pytest.param(name, marks=() if name == "volcano" else _COSCHEDULING) for name in GANGS],
)
class TestWithOurCrds(KubeflowGangs):
    pass


def test_a_batch_job_runs_under_the_real_job_controller(fed):
    template = pod_template(8, seconds=0, restartPolicy="Never")
    job = fed.apply(batch_job("sweep", template, parallelism=2, completions=4))
    [child] = fed.reaches(job, "Completed").children
    theirs = fed[child.cluster].get("BatchJob", "sweep")["status"]
    assert (child.succeeded, theirs["succeeded"], len(fed.pods_ever("sweep"))) == (4, 4, 4)

    fed.hub.delete(job)
    until(lambda: not fed.holders("BatchJob", "sweep") and not fed[child.cluster].pods("sweep"))


@pytest.mark.long
def test_a_batch_job_that_fails_says_why(fed):
    template = pod_template(seconds=0, restartPolicy="Never")
    template["metadata"]["annotations"][EXIT_CODE] = "3"
    job = fed.apply(batch_job("broken", template, backoffLimit=0))
    [child] = fed.reaches(job, "Failed").children
    assert (child.reason, len(fed.pods_ever("broken"))) == ("BackoffLimitExceeded", 1)


@pytest.mark.long
@needs_coscheduling
@pytest.mark.parametrize(
    ("kind", "container", "leader"),
    [("PyTorchJob", "pytorch", "Master"), ("MPIJob", "main", "Launcher")],
)
def test_it_is_suspended_resumed_and_deleted_with_its_pod_group(fed, kind, container, leader):
    roles = {
        role: {"replicas": pods, "template": pod_template(container=container, node="east-0")}
        for role, pods in ((leader, 1), ("Worker", 2))
    }
    spec = {FLAVOURS[kind].field: roles}
    job, east = fed.start(manifest("kubeflow.org/v1", kind, "ft", spec=spec)), fed["east"]

    def held():
        return (
            len(east.list(kind)),
            len(pod_groups(east, "scheduler-plugins")),
            len(east.pods("ft")),
        )

    assert held() == (1, 1, 3)
    fed.hub.suspend(job)
    until(lambda: held() == (0, 0, 0))
    fed.hub.resume(job)
    fed.running(job)
    fed.restart("agent/east", "hub")
    fed.finish(job)
    assert len(fed.pods_ever("ft")) == 6
    fed.hub.delete(job)
    until(lambda: held() == (0, 0, 0))


@pytest.mark.long
@needs_training_operator
def test_a_tfjob_that_lost_a_worker_for_good_is_recycled(fed):
    west = fed["west"]
    job = fed.start(tuned(tfjob("tf", "west-0"), termination_delay="1s"))
    before = fed.pods_running("tf")
    with fed.frozen(f"peer/west/{TRAINING_OPERATOR}" if FOLDER else "standin"):
        west.delete("Pod", "tf-worker-1", now=True)
        until(lambda: fed.status(job).gang.restarts == 1)
    until(lambda: len(fed.pods_running("tf") - before) == 4, 60)
    assert not fed.pods_running("tf") & before
    assert pod_groups(west, "volcano")["tf"]["minMember"] == 4


@pytest.mark.long
def test_a_users_kind_runs_once_a_cluster_serves_it(fed):
    """The test is the kind's operator."""
    north, name = fed["north"], "agent-policy"
    idle = fed.free("north")
    fed.cli("apply", "-f", ROOT / "examples" / "own-kind.yaml")
    job = fed.hub.get("trainer", name)
    fed.waiting(job, "Trainer")

    north.create(TRAINER_CRD)
    fed.child(job, name, "Pending")
    theirs = north.get("Trainer", name)
    owner = {key: theirs[key] for key in ("apiVersion", "kind")}
    owner |= {"name": name, "uid": uid(theirs), "controller": True}
    for index in range(2):
        pod = deepcopy(theirs["spec"]["learner"]) | {"kind": "Pod"}
        pod["metadata"] |= {"name": f"learner-{index}", "ownerReferences": [owner]}
        pod["metadata"]["annotations"][RUN_SECONDS] = "inf"
        north.create(pod)
    north.patch("Trainer", name, {"status": {"state": "Training"}})
    assert fed.running(job) == {name: "north"}
    until(lambda: fed.free("north") == idle - 16)
    [learner] = fed.hub.tree(job, pods=True).children
    assert [(pod.name, pod.ready) for pod in learner.pod_list] == [
        ("learner-0", True),
        ("learner-1", True),
    ]
    assert "2/2" in fed.cli("tree", "trainer", name).stdout

    north.patch("Trainer", name, {"status": {"state": "Trained"}})
    fed.cli("wait", f"trainer/{name}", "--timeout=60s")
    until(lambda: fed.free("north") == idle)
    fed.cli("delete", "trainer", name)
    until(lambda: not north.get("Trainer", name), 90)
    fed.cli("delete", "karta", "trainer")
