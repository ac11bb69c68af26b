"""A TrainJob runs through the stand-in for Kubeflow Trainer, on a member's runtime or the hub's."""

import pytest

from hyperfed import marks
from hyperfed_sandbox.standin.node.kubelet import RUN_SECONDS
from tests.e2e.builders import nodes
from tests.e2e.federation import federation
from tests.e2e.gangs import pod_groups
from tests.sdk.manifests.builders import with_metadata
from tests.sdk.manifests.trainjobs import patching, staged_runtime, trainjob
from tests.support import REFERENCE, needs_reference, until


def in_west(job):
    lasting = patching("podTemplateOverrides", metadata={"annotations": {RUN_SECONDS: "inf"}})
    job["spec"] |= lasting
    return with_metadata(job, annotations={"hyperfed.io/cluster-names": "west"})


def runs_as_a_gang(fed, job):
    job = fed.apply(job)
    fed.running(job, pods=2)
    west = fed["west"]
    assert [spec["minMember"] for spec in pod_groups(west, "volcano").values()] == [2]
    for pod in west.pods("job"):
        variables = {
            each["name"]: each.get("value") for each in pod["spec"]["containers"][0]["env"]
        }
        assert (variables["PET_NNODES"], variables["HYPERFED_ATTEMPT"]) == ("2", "1")
        assert marks.POD_OWNER in pod["metadata"]["labels"]
    fed.finish(job)


def runs_on_the_hubs_runtime(fed):
    own, job = staged_runtime(), in_west(trainjob("staged", nodes=2))
    first = own["spec"]["template"]["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]
    first["metadata"] = {"annotations": {RUN_SECONDS: "0"}}
    job = fed.apply(own, job)
    until(lambda: len(fed["west"].pods("staged")) == 3 and fed.status(job).running == 2)
    assert "model-initializer" in fed.cli("tree", "trainjob/staged").stdout
    logs = fed.cli("logs", "trainjob/staged", "--task", "model-initializer")
    assert "staged-model-initializer" in logs.stdout
    fed.end(job)
    fed.reaches(job, "Completed")
    fed.cli("delete", "trainjob/staged")
    until(lambda: not fed["west"].get("ClusterTrainingRuntime", "torch"))
    assert not fed["west"].get("TrainJob", "staged")


def test_a_plain_trainjob_runs_on_the_members_runtime(fed):
    runs_as_a_gang(fed, in_west(trainjob(nodes=2, gpus=8, on="torch-distributed")))


@pytest.mark.variant
def test_the_hubs_runtime_travels_and_goes_with_its_last_job(fed):
    runs_on_the_hubs_runtime(fed)


@pytest.mark.long
@needs_reference
def test_the_real_crds_take_what_the_hub_and_the_stand_in_write(tmp_path):
    (folder := tmp_path / "crds").mkdir()
    crds = REFERENCE / "upstream" / "crds"
    for pattern in ("member/*volcano*", "extra/trainer*", "extra/jobset*"):
        for path in crds.glob(pattern):
            (folder / path.name).symlink_to(path)
    with federation(tmp_path, {"west": [nodes(2)]}, gangs={"volcano": "west"}, crds=folder) as fed:
        runs_as_a_gang(fed, in_west(trainjob(nodes=2, gpus=8, on="torch-distributed")))
        runs_on_the_hubs_runtime(fed)
        late = in_west(trainjob("late", on="torch-distributed", activeDeadlineSeconds=2))
        late = fed.apply(late)
        assert fed.reaches(late, "Failed").children[0].reason == "DeadlineExceeded"
        assert not fed.new_tracebacks()
