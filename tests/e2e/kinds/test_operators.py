"""Kubeflow jobs run as one gang, whether their operator has its gang flag or not."""

import pytest

from hyperfed_sandbox.standin.kubeflow.job import FLAVOURS
from tests.e2e.builders import manifest, nodes, pod_template, queue
from tests.e2e.federation import federation
from tests.e2e.gangs import pod_groups
from tests.peers.programs import needs_mpi_operator, needs_training_operator
from tests.peers.sandbox import MpiSandbox
from tests.support import until

pytestmark = pytest.mark.long

_ROLES = {
    "PyTorchJob": ("pytorch", "Master"),
    "TFJob": ("tensorflow", "Chief"),
    "MPIJob": ("main", "Launcher"),
}


def training_job(kind, cluster, *, version="v1", **spec):
    container, leader = _ROLES[kind]
    roles = {
        role: {"replicas": pods, "template": pod_template(container=container)}
        for role, pods in ((leader, 1), ("Worker", 2))
    }
    job = manifest(
        f"kubeflow.org/{version}", kind, "ft", spec={FLAVOURS[kind].field: roles, **spec}
    )
    job["metadata"]["annotations"] = {"hyperfed.io/cluster-names": cluster}
    return job


def one_gang(fed, member, job):
    """Wait until its three pods run, and give the spec of the only PodGroup, which has them all."""
    fed.running(job, pods=3)
    [(name, spec)] = pod_groups(member, "volcano").items()
    for pod in member.pods("ft"):
        assert pod["metadata"]["annotations"]["scheduling.k8s.io/group-name"] == name
        assert pod["spec"]["schedulerName"] == "volcano"
    assert len(member.pods("ft")) == 3
    return spec


def nothing_left(member):
    return until(lambda: not member.pods("ft") and not pod_groups(member, "volcano"))


@pytest.fixture(scope="class")
def shared_federation(tmp_path_factory):
    pool = nodes(2)
    # The operator gives an MPIJob's launcher an init container that asks for some.
    pool["resources"]["ephemeral-storage"] = "100Gi"
    clusters = {"flag": [pool], "no-flag": [pool]}
    folder = tmp_path_factory.mktemp("operators")
    with federation(folder, clusters, flagged=["flag"]) as running:
        yield running


@needs_training_operator
@pytest.mark.parametrize("cluster", ["flag", "no-flag"])
class TestTrainingOperator:
    @pytest.mark.parametrize("kind", _ROLES)
    def test_it_completes_as_one_gang(self, fed, cluster, kind):
        job = fed.apply(training_job(kind, cluster))
        group = one_gang(fed, fed[cluster], job)
        assert group["minMember"] == 3
        fed.finish(job)
        assert len(fed.pods_ever()) == 3
        fed.hub.delete(job)
        nothing_left(fed[cluster])

    def test_it_resumes_under_its_name_in_a_queue_that_only_the_hub_has(self, fed, cluster):
        policy = {"schedulingPolicy": {"queue": "team"}}
        job = fed.apply(queue("team", 8), training_job("PyTorchJob", cluster, runPolicy=policy))
        assert one_gang(fed, fed[cluster], job)["queue"] == "team"
        fed.hub.suspend(job)
        nothing_left(fed[cluster])
        fed.hub.resume(job)
        assert one_gang(fed, fed[cluster], job)["queue"] == "team"
        fed.finish(job)
        assert len(fed.pods_ever()) == 6


@needs_mpi_operator
@pytest.mark.parametrize("flagged", [["west"], []], ids=["flag", "no-flag"])
def test_mpi_operators_job_completes_as_one_gang(tmp_path, flagged):
    clusters = {"west": [nodes(2)]}
    with federation(tmp_path, clusters, flagged=flagged, sandbox=MpiSandbox) as fed:
        job = fed.apply(training_job("MPIJob", "west", version="v2beta1"))
        assert one_gang(fed, fed["west"], job)["minMember"] == 3
        fed.finish(job)
        fed.hub.delete(job)
        nothing_left(fed["west"])
        assert not fed.new_tracebacks()
