"""Tests which states are final, by each operator's own rules."""

import pytest

from hyperfed.kinds.defined.statuses import state_by
from hyperfed.kinds.reading import state_of
from tests.hub import kinds as k

MPI_OPERATOR = k.mpijob() | {"apiVersion": "kubeflow.org/v2beta1"}


def holds(name, reason="", **status):
    return {"conditions": [{"type": name, "status": "True", "reason": reason}], **status}


@pytest.mark.parametrize(
    ("obj", "status", "phase"),
    [
        (k.ray_cluster(), {"state": "failed"}, "Restarting"),
        (k.ray_cluster(), holds("RayClusterProvisioned", state="failed"), "Restarting"),
        (k.ray_cluster(), {"state": "suspended"}, "Suspended"),
        (k.ray_cluster(), holds("RayClusterSuspending", state="ready"), "Suspended"),
        (k.ray_job(), {"jobDeploymentStatus": "Suspending"}, "Suspended"),
        (k.ray_job(), {"jobDeploymentStatus": "Retrying", "jobStatus": "FAILED"}, "Restarting"),
        (k.ray_job(), {"jobDeploymentStatus": "Complete", "jobStatus": "STOPPED"}, "Terminated"),
        (MPI_OPERATOR, holds("Failed", "MPIJobEvicted"), "Restarting"),
        (MPI_OPERATOR, holds("Failed", "MPIJobEvicted", completionTime="2030"), "Failed"),
        (MPI_OPERATOR, holds("Failed", "BackoffLimitExceeded"), "Failed"),
        (k.mpijob(), holds("Failed", "MPIJobEvicted"), "Failed"),
        *((make(), holds("Suspended"), "Suspended") for make in (k.tfjob, k.batch_job, k.jobset)),
    ],
)
def test_only_a_final_state_is_final(obj, status, phase):
    assert state_of(obj | {"status": status}).phase == phase


@pytest.mark.parametrize(("ends", "phase"), [(True, "Failed"), (False, "Restarting")])
def test_a_defined_kind_that_never_completes_never_fails_for_good(ends, phase):
    mappings = {"failed": [{"byPhase": "bad"}], "completed": [{"byPhase": "done"}] * ends}
    rules = {"phaseDefinition": {"path": ".status.state"}, "statusMappings": mappings}
    assert state_by(rules, {"status": {"state": "bad"}}).phase == phase
