"""Provides the CRDs to install in a cluster: small built-in ones, or those in a given folder."""

from pathlib import Path

import yaml

from hyperfed.errors import InvalidError
from hyperfed.jsontypes import Json
from hyperfed_sandbox.standin.kubeflow.job import FLAVOURS
from hyperfed_sandbox.standin.objects import KINDS, KUEUE_KINDS

_GANG_KINDS = {
    "scheduler-plugins": "Coscheduling",
    "scheduler-plugins-legacy": "LegacyCoscheduling",
}
_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_TASK_NAME = {"type": "string", "maxLength": 63, "pattern": f"^{_LABEL}$"}
_NAME = {"type": "string", "maxLength": 253, "pattern": rf"^{_LABEL}(\.{_LABEL})*$"}


def crd_files(folder: Path | None) -> list[Path] | None:
    if folder is None:
        return None
    files = sorted(p.absolute() for p in folder.glob("*") if p.suffix in (".yaml", ".yml", ".json"))
    if not files:
        raise InvalidError(f"{folder} is not a folder with CRDs in YAML or JSON files")
    return files


def read_crds(files: list[Path]) -> list[Json]:
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    crds = []
    for path in files:
        try:
            documents = [item for item in yaml.load_all(path.read_bytes(), loader) if item]
        except (OSError, yaml.YAMLError) as error:
            raise InvalidError(f"can't read {path}: {error}") from error
        for document in documents:
            if not isinstance(document, dict) or document.get("kind") != "CustomResourceDefinition":
                raise InvalidError(f"{path} holds something other than a CustomResourceDefinition")
        crds += documents
    return crds


def ours_except(given: list[Json]) -> list[Json]:
    """The control cluster's CRDs: those `given`, and ours for the other kinds."""
    from hyperfed.manifests.crds import control_crds

    return list({crd["metadata"]["name"]: crd for crd in control_crds() + given}.values())


def volcano_crds() -> list[Json]:
    """Small CRDs that check names and counts, and have a status subresource where Volcano's do."""
    task = _object({"name": _TASK_NAME, "replicas": _count(), "minAvailable": _count()})
    job = {
        "queue": _NAME | {"default": "default"},
        "priorityClassName": _NAME,
        "schedulerName": {"type": "string", "maxLength": 63},
        "maxRetry": _count() | {"default": 3},
        "minAvailable": _count(),
        "minSuccess": _count(1),
        "ttlSecondsAfterFinished": _count(),
        "tasks": {"type": "array", "minItems": 1, "items": task},
    }
    group = {"queue": _NAME | {"default": "default"}, "minMember": _count()}
    queue = {
        "weight": _count(1) | {"default": 1, "maximum": 65535},
        "priority": _count(),
        "parent": _NAME,
    }
    return [
        _crd(
            "batch.volcano.sh/v1alpha1",
            "Job",
            ["vcjob", "vj"],
            {
                "Status": ".status.state.phase",
                "MinAvailable": ".status.minAvailable",
                "Running": ".status.running",
                "Queue": ".spec.queue",
            },
            status=True,
            spec=job,
        ),
        _crd(
            "scheduling.volcano.sh/v1beta1",
            "PodGroup",
            ["pg"],
            {
                "Status": ".status.phase",
                "MinMember": ".spec.minMember",
                "Running": ".status.running",
            },
            spec=group,
        ),
        _crd(
            "scheduling.volcano.sh/v1beta1",
            "Queue",
            ["q"],
            {"State": ".status.state"},
            status=True,
            spec=queue,
            scope="Cluster",
        ),
        _crd("bus.volcano.sh/v1alpha1", "Command", [], {"Action": ".action"}),
        _crd(
            KINDS["HyperNode"][0],
            "HyperNode",
            ["hn"],
            {"Tier": ".spec.tier"},
            status=True,
            scope="Cluster",
        ),
    ]


def kubeflow_crds() -> list[Json]:
    columns = {"State": ".status.conditions[-1:].type"}
    return [_crd(KINDS[kind][0], kind, [], columns, status=True) for kind in FLAVOURS]


def trainer_crds() -> list[Json]:
    """The TrainJob's schema names the one field by which an agent tells Trainer v2.3."""
    schema = _object({"terminationGracePeriodSeconds": _count()})
    path = "runtimePatches[].trainingRuntimeSpec.template.spec.replicatedJobs[].template.spec"
    for field in reversed(f"{path}.template.spec".split(".")):
        inner = {"type": "array", "items": schema} if field.endswith("[]") else schema
        schema = _object({field.removesuffix("[]"): inner})
    columns, version = {"State": ".status.conditions[-1:].type"}, KINDS["TrainJob"][0]
    return [
        _crd(version, "TrainJob", [], columns, status=True, spec=schema["properties"]),
        _crd(version, "TrainingRuntime", [], {}),
        _crd(version, "ClusterTrainingRuntime", [], {}, scope="Cluster"),
        _crd(KINDS["JobSet"][0], "JobSet", [], {"State": ".status.terminalState"}, status=True),
    ]


def with_gang_crd(crds: list[Json], gang_scheduler: str) -> list[Json]:
    """`crds`, and the PodGroup of scheduler-plugins if the cluster runs that and they lack it."""
    kind = _GANG_KINDS.get(gang_scheduler)
    if kind is None:
        return crds
    columns = {"Phase": ".status.phase", "MinMember": ".spec.minMember"}
    crd = _crd(KINDS[kind][0], "PodGroup", [], columns, status=kind == "Coscheduling")
    if kind == "LegacyCoscheduling":
        # An API server takes a group under k8s.io only with this annotation.
        crd["metadata"]["annotations"] = {"api-approved.kubernetes.io": "unapproved, a stand-in"}
    names = {other["metadata"]["name"] for other in crds}
    return crds if crd["metadata"]["name"] in names else [*crds, crd]


def with_domain_crd(crds: list[Json]) -> list[Json]:
    """`crds`, and NVIDIA's ComputeDomain if they lack it."""
    crd = _crd(KINDS["ComputeDomain"][0], "ComputeDomain", [], {}, status=True)
    return list({each["metadata"]["name"]: each for each in (crd, *crds)}.values())


def with_kueue_crds(crds: list[Json], *, installed: bool) -> list[Json]:
    """`crds` with all of Kueue's, ours where they lack one, or else with none of them."""
    columns = {
        "Workload": {"Queue": ".spec.queueName", "Reserved in": ".status.admission.clusterQueue"},
        "LocalQueue": {"ClusterQueue": ".spec.clusterQueue"},
        "ClusterQueue": {"Cohort": ".spec.cohortName", "Admitted": ".status.admittedWorkloads"},
    }
    ours = {}
    for kind, (api_version, plural) in KUEUE_KINDS.items():
        scope = "Namespaced" if kind in ("Workload", "LocalQueue") else "Cluster"
        crd = _crd(api_version, kind, [], columns.get(kind, {}), status=True, scope=scope)
        crd["spec"]["names"]["plural"] = plural
        crd["metadata"]["name"] = name = f"{plural}.{crd['spec']['group']}"
        ours[name] = crd
    given = {crd["metadata"]["name"]: crd for crd in crds}
    return [crd for name, crd in (ours | given).items() if installed or name not in ours]


def without_volcano(crds: list[Json]) -> list[Json]:
    return [crd for crd in crds if not crd["metadata"]["name"].endswith(".volcano.sh")]


def _count(minimum: int = 0) -> Json:
    return {"type": "integer", "minimum": minimum}


def _object(properties: Json) -> Json:
    """The schema of an object that also keeps fields that aren't listed."""
    anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    return anything | ({"properties": properties} if properties else {})


def _crd(
    api_version: str,
    kind: str,
    short_names: list[str],
    columns: dict[str, str],
    *,
    status: bool = False,
    spec: Json | None = None,
    scope: str = "Namespaced",
) -> Json:
    group, version = api_version.split("/")
    plural = f"{kind.lower()}s"
    schema = _object({"spec": _object(spec)} if spec else {})
    printed = [{"name": name, "type": "string", "jsonPath": path} for name, path in columns.items()]
    age = {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": scope,
            "names": {"kind": kind, "plural": plural, "shortNames": short_names},
            "versions": [
                {
                    "name": version,
                    "served": True,
                    "storage": True,
                    "schema": {"openAPIV3Schema": schema},
                    "subresources": {"status": {}} if status else {},
                    "additionalPrinterColumns": [*printed, age],
                }
            ],
        },
    }
