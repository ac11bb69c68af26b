"""TrainJobs and their runtimes are refused for what Trainer would refuse, or would never run."""

import pytest

from hyperfed.errors import InvalidError
from hyperfed.manifests import check
from tests.sdk.manifests.builders import with_metadata
from tests.sdk.manifests.trainjobs import patching, runtime, step, trainjob

_ENV = [{"name": "node", "env": [{"name": "A", "value": "b"}]}]
_LARGE = {"annotations": {"note": "x" * 50_000}}
_TO_MANY = [{"targetJobs": [{"name": f"j{n}"} for n in range(3)], "metadata": _LARGE}]


@pytest.mark.parametrize(
    ("obj", "fault"),
    [
        (trainjob(runtimeRef={"name": "a", "kind": "Runtime"}), "ClusterTrainingRuntime"),
        (trainjob(trainer={"numProcPerNode": "many"}), "must be auto, cpu, gpu or a number"),
        (trainjob(gpus="0.5"), "must be a whole number"),
        (trainjob(managedBy="example.com/mine"), "spec.managedBy"),
        (with_metadata(trainjob(), name="x" * 50), "at most 48 are allowed"),
        (trainjob(**patching("runtimePatches", schedulerName="volcano")), "set it in the runtime"),
        (trainjob(**patching("podSpecOverrides", containers=_ENV)), "under spec.trainer"),
        (trainjob(**patching("runtimePatches", tolerations=[{}])), "must be Exists"),
        (trainjob(**patching("podSpecOverrides"), **patching("runtimePatches")), "has both"),
        (trainjob(podTemplateOverrides=_TO_MANY), "128 KiB, counting each target"),
        (runtime(mlPolicy={"torch": {}, "mpi": {}}), "can't stand beside torch"),
        (runtime(step() | {"replicas": 2}), "must be 1 in the job of the step trainer"),
        (runtime(step(containers=[{"name": "main"}])), "needs a container named node"),
        (runtime(step(after={"fetch": "Complete"})), "no earlier replicatedJob 'fetch'"),
    ],
)
def test_a_fault_is_named(obj, fault):
    with pytest.raises(InvalidError, match=fault):
        check(obj)


def test_a_runtime_may_leave_its_image_and_its_volumes_to_the_job():
    container = {"name": "node", "volumeMounts": [{"name": "data", "mountPath": "/data"}]}
    given = runtime(step(containers=[container]))
    checked, warnings = check(given)
    assert (checked["spec"], warnings) == (given["spec"], [])
