"""Real kubectl runs upstream's own HyperJobs, with our CRDs and with upstream's."""

import shutil

import pytest

from tests.e2e.builders import hyperjob, manifest, nodes, tuned, vcjob
from tests.e2e.federation import federation
from tests.e2e.kinds.test_upstream import ascend
from tests.e2e.kubectl import Kubectl, condition
from tests.support import REFERENCE, needs_reference, throughout, until

pytestmark = [needs_reference, pytest.mark.long]
FLOW = "flow.volcano.sh/v1alpha1"


@pytest.fixture(scope="module", params=["ours", "upstream's"])
def shared_federation(request, tmp_path_factory):
    clusters = {
        "cluster-gpu-west-1": [nodes(16)],
        "cluster-gpu-east-1": [nodes(16)],
        "cluster-ascend-910b-1": ascend("910B"),
        "cluster-ascend-910c-1": ascend("910C"),
    }
    folder, crds = tmp_path_factory.mktemp("bridge"), None
    if request.param != "ours":
        crds = shutil.copytree(REFERENCE / "upstream/crds/control", folder / "crds")
        for name in ("batch.volcano.sh_jobs.yaml", "scheduling.volcano.sh_queues.yaml"):
            shutil.copy(REFERENCE / "upstream/crds/member" / name, crds)
    with federation(folder, clusters, control_cluster=True, control_crds=crds) as running:
        yield running


@pytest.fixture
def kubectl(fed):
    kubectl = Kubectl(fed)
    yield kubectl
    kubectl.clear()


def test_the_three_hyperjobs_run_and_one_deleted_behind_the_hubs_back_goes(fed, kubectl):
    paths = sorted(REFERENCE.glob("manifests/hyperjob/vg-pr--*"))
    names = [kubectl("apply", "-f", path, "-o", "name").strip() for path in paths]
    assert len(names) == 3
    for name in names:
        obj = kubectl.wait(name, "Completed")
        job = fed.hub.get("hyperjob", obj["metadata"]["name"])
        assert job.metadata.uid == obj["metadata"]["uid"]
        groups = zip(
            obj["spec"]["replicatedJobs"], obj["status"]["replicatedJobsStatus"], strict=True
        )
        for wanted, got in groups:
            [task] = wanted["templateSpec"]["tasks"]
            assert got["succeeded"] == wanted["replicas"] * task["replicas"]
        for child in job.status.children:
            assert fed.created(child.name) == [child.cluster]
        until(lambda name=name: "Placed" in kubectl("describe", name).partition("Events:")[2])

    gone, *kept = (fed.hub.get("hyperjob", name.partition("/")[2]) for name in names)
    fed.box.kill("hub")
    kubectl("delete", names[0])
    fed.revive()
    until(lambda: not any(fed.holders("Job", child.name) for child in gone.status.children))
    assert {job.name for job in fed.hub.list("hyperjob")} == {job.name for job in kept}


def test_faulty_and_waiting_objects_say_why_and_are_then_left_alone(kubectl):
    faulty, queue = tuned(hyperjob("faulty"), sprad="Distinct"), "scheduling.volcano.sh/v1beta1"
    kubectl.apply(
        faulty, hyperjob("huge", 99), vcjob("wide", 99), manifest(queue, "Queue", "team", spec={})
    )
    kubectl.told("hj/faulty", "Refused", "did you mean spread?")
    kubectl.told("hj/huge", "Waiting", "cluster-gpu-west-1")
    kubectl.told("vcjob/wide", "Waiting", "cluster-gpu-west-1")
    assert "sprad" in condition(kubectl.get("hj/faulty"), "Accepted")["message"]
    assert condition(kubectl.get("hj/huge"), "Waiting")["reason"] == "Never"
    assert kubectl.get("vcjob/wide")["status"]["state"]["message"]
    kubectl.marked("vcjob/wide", "Taken")
    kubectl.marked("hj/huge", "Taken")
    assert kubectl.get("queue/team")["status"]["state"] == "Open"

    def versions():
        everything = kubectl.get("hj,vcjob,queue,events")["items"]
        return [obj["metadata"]["resourceVersion"] for obj in everything]

    before = versions()
    throughout(lambda: versions() == before, 5)


def test_a_flow_runs(fed, kubectl):
    template = manifest(FLOW, "JobTemplate", "a", spec=vcjob("", seconds=0)["spec"])
    kubectl.apply(manifest(FLOW, "JobFlow", "f", spec={"flows": [{"name": "a"}]}))
    kubectl.told("jf/f", "Waiting", "JobTemplate a")
    kubectl.apply(template)
    kubectl("wait", "jf/f", "--for=jsonpath={.status.state.phase}=Succeed", "--timeout=100s")
    kubectl.told("jf/f", "StepCompleted")
    assert kubectl.get("jf/f")["status"]["completedJobs"] == ["f-a"]
    assert kubectl.get("jt/a")["status"]["jobDependsOnList"] == ["f-a"]
    assert len(fed.created("f-a")) == 1
