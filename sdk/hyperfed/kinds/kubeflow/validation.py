"""Validates a TFJob, PyTorchJob or MPIJob as Kubeflow's operators do, and warns of likely slips."""

from typing import NamedTuple

from hyperfed.jsontypes import Json
from hyperfed.kinds.kubeflow.model import MPIJob, PyTorchJob, ReplicaSpec, TFJob
from hyperfed.manifests.parsing.plain import mapping_at
from hyperfed.manifests.validation import workloads
from hyperfed.manifests.validation.derived_names import check_derived
from hyperfed.manifests.validation.pod_fields import tidy_quantity
from hyperfed.manifests.validation.pod_template import check_template_at
from hyperfed.manifests.validation.report import Report, at, did_you_mean, not_among, show
from hyperfed.manifests.validation.schema import Schema
from hyperfed.registry import MPIJOB, PYTORCHJOB, TFJOB


class _Conventions(NamedTuple):
    field: str
    types: tuple[str, ...]
    container: str
    restart_policy: str


_CONVENTIONS = {
    TFJOB.name: _Conventions(
        "tfReplicaSpecs", ("Chief", "Master", "PS", "Worker", "Evaluator"), "tensorflow", "Never"
    ),
    PYTORCHJOB.name: _Conventions(
        "pytorchReplicaSpecs", ("Master", "Worker"), "pytorch", "OnFailure"
    ),
    MPIJOB.name: _Conventions("mpiReplicaSpecs", ("Launcher", "Worker"), "", "Never"),
}
_ONLY_V1 = ("mainContainer", "cleanPodPolicy")
_ONLY_V2 = (
    "runLauncherAsWorker",
    "sshAuthMountPath",
    "launcherCreationPolicy",
    "mpiImplementation",
)
_OPERATORS = ("kubeflow.org/training-operator", "kubeflow.org/mpi-operator")
_MPI_VOLUMES = {
    ("kubeflow.org/v1", "launcher"): ("mpi-job-config", "mpi-job-kubectl"),
    ("kubeflow.org/v1", "worker"): ("mpi-job-config",),
    ("kubeflow.org/v2beta1", "launcher"): ("mpi-job-config", "ssh-auth"),
    ("kubeflow.org/v2beta1", "worker"): ("ssh-auth",),
}
"""The volumes that each version's operator adds to the pods of each role."""


class _Replica(NamedTuple):
    path: str
    spec: Json
    pods: int


def check_kubeflow(obj: Json, report: Report) -> None:
    workloads.check_annotations(obj, report)
    spec, conventions = mapping_at(obj, "spec"), _CONVENTIONS[obj["kind"]]
    path, sound = f"spec.{conventions.field}", report.sound("spec")
    for name, replica in mapping_at(spec, conventions.field).items():
        if isinstance(replica, dict):
            mpi = obj["kind"] == MPIJOB.name
            added = _MPI_VOLUMES.get((obj["apiVersion"], name.lower()), ()) if mpi else ()
            check_template_at(replica, "template", at(path, name), report, ReplicaSpec, added)
    if not sound:
        return
    replicas = _replicas(spec[conventions.field], conventions, path, report)
    for replica in replicas.values():
        if report.sound(replica.path):
            _check_replica(replica, conventions, obj["apiVersion"], report)
    if obj["kind"] == MPIJOB.name:
        _check_mpi(obj, replicas, path, report)
    elif obj["kind"] == PYTORCHJOB.name:
        _check_pytorch(spec, replicas, report)
    elif "Chief" in replicas and "Master" in replicas:
        report.error(replicas["Master"].path, "can't stand beside Chief")
    total = sum(replica.pods for replica in replicas.values())
    if not spec[conventions.field]:
        report.error(path, "must not be empty")
    _check_run_policy(spec.get("runPolicy", {}), total, report)
    if workloads.check_pod_count(total, path, report):
        suffixes = [
            "-launcher" if name == "Launcher" else f"-{name.lower()}-{max(replica.pods - 1, 0)}"
            for name, replica in replicas.items()
        ]
        check_derived(obj, suffixes, report, service=True)


def _replicas(
    specs: Json, conventions: _Conventions, path: str, report: Report
) -> dict[str, _Replica]:
    """Return the replicas by their canonical type. The operators take `worker` for `Worker`."""
    proper = {name.lower(): name for name in conventions.types}
    found: dict[str, _Replica] = {}
    for written, spec in specs.items():
        where, name = at(path, written), proper.get(written.lower())
        if name in found:
            report.error(where, f"{name} is given twice")
        elif name:
            default = int(name != "Worker" or "Launcher" not in conventions.types)
            found[name] = _Replica(where, spec, spec.get("replicas", default))
        elif "PS" in conventions.types:
            # TensorFlow takes any task type, and the operator makes pods for it.
            message = f"{not_among(written, conventions.types)}; it is passed on as it is"
            report.warn(where, message, did_you_mean(written, conventions.types))
            report.expect(where, "" if written.isalnum() else "may have only letters and digits")
            found[written] = _Replica(where, spec, spec.get("replicas", 1))
        else:
            hint = did_you_mean(written, conventions.types)
            report.error(where, not_among(written, conventions.types), hint)
    return found


def _check_replica(
    replica: _Replica, conventions: _Conventions, version: str, report: Report
) -> None:
    pod, path = replica.spec["template"]["spec"], f"{replica.path}.template.spec"
    names = [container["name"] for container in pod["containers"]]
    if conventions.container and names and conventions.container not in names:
        message = f"needs a container named {conventions.container}"
        report.error(f"{path}.containers", message, f"rename {show(names[0])}")
    policy = replica.spec.get("restartPolicy")
    if version != MPIJOB.api_version:
        if policy in ("Always", "ExitCode"):
            report.error(f"{replica.path}.restartPolicy", not_among(policy, ("Never", "OnFailure")))
    elif pod.get("restartPolicy") not in (None, "", policy := policy or conventions.restart_policy):
        message = f"has no effect: the operator replaces it with {policy}"
        report.warn(f"{path}.restartPolicy", message, "set restartPolicy beside replicas")


def _check_mpi(obj: Json, replicas: dict[str, _Replica], path: str, report: Report) -> None:
    spec, first = obj["spec"], obj["apiVersion"] == MPIJOB.api_version
    for field in _ONLY_V2 if first else _ONLY_V1:
        if field in spec:
            other = MPIJOB.other_versions[0] if first else MPIJOB.api_version
            report.error(f"spec.{field}", f"is a field of {other}, not of {obj['apiVersion']}")
    if "Launcher" not in replicas:
        report.error(f"{path}.Launcher", "is required")
    elif replicas["Launcher"].pods != 1:
        report.error(f"{replicas['Launcher'].path}.replicas", "must be 1")
    if (worker := replicas.get("Worker")) and not worker.pods:
        tell = report.warn if first else report.error
        tell(f"{worker.path}.replicas", "is 0 or not set, so there are no workers")
    inner = spec.get("runPolicy", {}).get("cleanPodPolicy")
    if inner and spec.get("cleanPodPolicy", inner) != inner:
        report.error("spec.cleanPodPolicy", "contradicts runPolicy.cleanPodPolicy")


def _check_pytorch(spec: Json, replicas: dict[str, _Replica], report: Report) -> None:
    if (master := replicas.get("Master")) and master.spec.get("replicas") != 1:
        report.error(f"{master.path}.replicas", "must be given as 1")
    elastic = spec.get("elasticPolicy", {})
    workloads.check_order(elastic, "minReplicas", "maxReplicas", "spec.elasticPolicy", report)
    if "nProcPerNode" in elastic and "nprocPerNode" in spec:
        report.error("spec.elasticPolicy.nProcPerNode", "can't stand beside spec.nprocPerNode")


def _check_run_policy(policy: Json, pods: int, report: Report) -> None:
    workloads.check_manager(policy, "spec.runPolicy", _OPERATORS, report)
    gang, path = policy.get("schedulingPolicy", {}), "spec.runPolicy.schedulingPolicy"
    if (minimum := gang.get("minAvailable", pods)) > pods:
        report.error(f"{path}.minAvailable", f"{minimum} is more than the job's {pods} pods")
    if gang.get("queue") == "root":
        report.error(f"{path}.queue", "the root queue takes no jobs")
    if amounts := gang.get("minResources"):
        gang["minResources"] = {name: tidy_quantity(value) for name, value in amounts.items()}


TFJOB_SCHEMA = Schema(TFJob, check_kubeflow)
PYTORCHJOB_SCHEMA = Schema(PyTorchJob, check_kubeflow)
MPIJOB_SCHEMA = Schema(MPIJob, check_kubeflow)
