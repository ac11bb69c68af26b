"""Reads common fields of Kubernetes objects, and gives each kind's API path."""

import re
from datetime import UTC, datetime

from hyperfed.jsontypes import Json

Key = tuple[str, str]
"""A namespace, which is "" for a cluster-wide kind, and a name."""

KUEUE_KINDS = {
    kind: ("kueue.x-k8s.io/v1beta2", plural)
    for kind, plural in (
        ("ResourceFlavor", "resourceflavors"),
        ("Cohort", "cohorts"),
        ("ClusterQueue", "clusterqueues"),
        ("LocalQueue", "localqueues"),
        ("Workload", "workloads"),
        ("WorkloadPriorityClass", "workloadpriorityclasses"),
    )
}
KINDS = {
    **KUEUE_KINDS,
    "PriorityClass": ("scheduling.k8s.io/v1", "priorityclasses"),
    "BatchJob": ("batch/v1", "jobs"),
    "Node": ("v1", "nodes"),
    "Namespace": ("v1", "namespaces"),
    "ServiceAccount": ("v1", "serviceaccounts"),
    "Pod": ("v1", "pods"),
    "Event": ("v1", "events"),
    "Service": ("v1", "services"),
    "ConfigMap": ("v1", "configmaps"),
    "Secret": ("v1", "secrets"),
    "PersistentVolumeClaim": ("v1", "persistentvolumeclaims"),
    "NetworkPolicy": ("networking.k8s.io/v1", "networkpolicies"),
    "DeviceClass": ("resource.k8s.io/v1", "deviceclasses"),
    "ResourceSlice": ("resource.k8s.io/v1", "resourceslices"),
    "ResourceClaim": ("resource.k8s.io/v1", "resourceclaims"),
    "ResourceClaimTemplate": ("resource.k8s.io/v1", "resourceclaimtemplates"),
    "ComputeDomain": ("resource.nvidia.com/v1beta1", "computedomains"),
    "Job": ("batch.volcano.sh/v1alpha1", "jobs"),
    "PodGroup": ("scheduling.volcano.sh/v1beta1", "podgroups"),
    "Queue": ("scheduling.volcano.sh/v1beta1", "queues"),
    "HyperNode": ("topology.volcano.sh/v1alpha1", "hypernodes"),
    "Command": ("bus.volcano.sh/v1alpha1", "commands"),
    "TFJob": ("kubeflow.org/v1", "tfjobs"),
    "PyTorchJob": ("kubeflow.org/v1", "pytorchjobs"),
    "MPIJob": ("kubeflow.org/v1", "mpijobs"),
    "TrainJob": ("trainer.kubeflow.org/v1alpha1", "trainjobs"),
    "TrainingRuntime": ("trainer.kubeflow.org/v1alpha1", "trainingruntimes"),
    "ClusterTrainingRuntime": ("trainer.kubeflow.org/v1alpha1", "clustertrainingruntimes"),
    "JobSet": ("jobset.x-k8s.io/v1alpha2", "jobsets"),
    "Coscheduling": ("scheduling.x-k8s.io/v1alpha1", "podgroups"),
    "LegacyCoscheduling": ("scheduling.sigs.k8s.io/v1alpha1", "podgroups"),
}
COSCHEDULING = {
    "Coscheduling": "scheduling.x-k8s.io/pod-group",
    "LegacyCoscheduling": "pod-group.scheduling.sigs.k8s.io",
}
"""Our names for the PodGroups of scheduler-plugins, and the label by which a pod joins each."""
_REAL_NAMES = dict.fromkeys(COSCHEDULING, "PodGroup") | {"BatchJob": "Job"}
GROUP_NAME = "scheduling.k8s.io/group-name"
TASK = "volcano.sh/task-spec"

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}


def path_of(kind: str, namespace: str = "", name: str = "") -> str:
    version, plural = KINDS[kind]
    root = "/api/v1" if version == "v1" else f"/apis/{version}"
    return "/".join(filter(None, (root, namespace and f"namespaces/{namespace}", plural, name)))


def header_of(kind: str) -> Json:
    return {"apiVersion": KINDS[kind][0], "kind": _REAL_NAMES.get(kind, kind)}


def key_of(obj: Json) -> Key:
    return obj["metadata"].get("namespace", ""), obj["metadata"]["name"]


def annotations(obj: Json) -> dict[str, str]:
    return obj["metadata"].get("annotations") or {}


def status_of(obj: Json) -> Json:
    return obj.get("status") or {}


def phase_of(obj: Json) -> str:
    return str(status_of(obj).get("phase", ""))


def deleting(obj: Json) -> bool:
    return "deletionTimestamp" in obj["metadata"]


def ended(pod: Json) -> bool:
    return phase_of(pod) in ("Succeeded", "Failed")


def condition(obj: Json, kind: str) -> Json:
    return next((c for c in status_of(obj).get("conditions") or () if c["type"] == kind), {})


def is_ready(obj: Json) -> bool:
    return condition(obj, "Ready").get("status") == "True"


def controller_of(obj: Json) -> Json:
    """The reference to whatever controls `obj`, or an empty one."""
    owners = obj["metadata"].get("ownerReferences") or ()
    return next((owner for owner in owners if owner.get("controller")), {})


def child_metadata(owner: Json, name: str) -> Json:
    """The metadata of a new object that `owner` controls."""
    named = {field: owner["metadata"][field] for field in ("name", "uid")}
    flags = {"controller": True, "blockOwnerDeletion": True}
    reference = {"apiVersion": owner["apiVersion"], "kind": owner["kind"]} | named | flags
    return {"name": name, "namespace": key_of(owner)[0], "ownerReferences": [reference]}


def owning_job(obj: Json) -> Json:
    """The reference to the VCJob that controls `obj`, or an empty one."""
    owner = controller_of(obj)
    return owner if owner.items() >= header_of("Job").items() else {}


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(int(seconds), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def parse_time(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()


def created_at(obj: Json) -> float:
    return parse_time(obj["metadata"]["creationTimestamp"])


def parse_duration(text: str) -> float:
    """Seconds from Go's notation, such as 1m30s."""
    pieces = re.findall(r"(\d*\.?\d+)(ns|us|µs|ms|s|m|h)", text)
    return sum(float(number) * _SECONDS[unit] for number, unit in pieces)
