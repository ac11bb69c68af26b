"""Jobs run unchanged on members with Volcano's, Kubeflow's and scheduler-plugins' own CRDs."""

import pytest

from tests.e2e.builders import nodes
from tests.e2e.federation import federation
from tests.e2e.gangs import KubeflowGangs
from tests.support import REFERENCE, needs_reference, reference_files

pytestmark = [needs_reference, pytest.mark.long]


def ascend(model):
    resource = f"huawei.com/ascend{model.lower()}"
    return [nodes(8, resource, labels={"hardware-type": f"Ascend{model}"})]


@pytest.fixture(scope="module")
def shared_federation(tmp_path_factory):
    clusters = {
        "cluster-gpu-west-1": [nodes(16)],
        "cluster-gpu-east-1": [nodes(16)],
        "cluster-ascend-910b-1": ascend("910B"),
        "cluster-ascend-910c-1": ascend("910C"),
    }
    crds = REFERENCE / "upstream/crds/member"
    gangs = {"volcano": "cluster-gpu-west-1", "scheduler-plugins": "cluster-gpu-east-1"}
    folder = tmp_path_factory.mktemp("upstream")
    with federation(folder, clusters, gangs=gangs, crds=crds) as running:
        yield running


@pytest.mark.parametrize("scheduler", ["volcano", "scheduler-plugins"])
class TestWithTheirCrds(KubeflowGangs):
    pass


@pytest.mark.parametrize("path", reference_files("manifests/hyperjob/vg-pr--*"))
def test_it_runs_to_completion(fed, path):
    name = fed.cli("apply", "-f", path, "-o", "name").stdout.strip()
    fed.cli("wait", name, "--for=condition=Completed", "--timeout=200s")
    job = fed.hub.get(name)
    for wanted, got in zip(
        job.spec["replicatedJobs"], job.status.replicated_jobs_status, strict=True
    ):
        [task] = wanted["templateSpec"]["tasks"]
        assert got.succeeded == wanted["replicas"] * task["replicas"]
        assert [s.phase for s in got.job_states.values()] == ["Completed"] * wanted["replicas"]
        used = {c.cluster for c in job.status.children if c.group == wanted["name"]}
        assert used <= set(wanted.get("clusterNames", fed.members))
    for child in job.status.children:
        assert fed.created(child.name) == [child.cluster]
        row = fed[child.cluster].kubectl("get", "vcjob", child.name, "--no-headers")
        assert row.split()[:2] == [child.name, "Completed"]


@pytest.mark.parametrize("path", reference_files("manifests/hyperjob/volcano-design--*"))
def test_one_that_can_never_finish_is_accepted_with_a_warning(fed, path):
    done = fed.cli("apply", "-f", path)
    assert "created" in done.stdout
    assert "restartPolicy" in done.stderr
    [job] = fed.hub.list("hyperjob")
    for child in fed.reaches(job, "Running").children:
        assert fed.created(child.name) == [child.cluster]
