"""Reads training runtimes, and tells the releases of Kubeflow Trainer apart.

A TrainJob has no pod template. It names a runtime, which holds the template of a JobSet.
"""

from collections.abc import Iterator
from enum import IntEnum
from typing import Any

import orjson

from hyperfed.jsontypes import Json
from hyperfed.kinds.parts import value_at
from hyperfed.kinds.podsets import Ref
from hyperfed.registry import CLUSTER_TRAINING_RUNTIME, TRAINING_RUNTIME, TRAINJOB

RUNTIME_KINDS = (CLUSTER_TRAINING_RUNTIME.name, TRAINING_RUNTIME.name)
TRAINJOB_CRD = Ref("CustomResourceDefinition", "", f"{TRAINJOB.plural}.{TRAINJOB.group}")
"""The fixture by which an agent reports Trainer's `Release`, once it has listed the runtimes."""
MAX_SUMMARY_BYTES = 64 * 1024
MAX_JOBS = 100

ANCESTOR = "trainer.kubeflow.org/trainjob-ancestor-step"
"""The label on a Job's template that says which part of a TrainJob's spec applies to it."""
TRAINER, NODE = "trainer", "node"
INITIALIZERS = {"dataset": "dataset-initializer", "model": "model-initializer"}
"""For each field of `initializer`, the name of its ancestor, its job and its container."""
CONTAINERS = {TRAINER: NODE} | {name: name for name in INITIALIZERS.values()}
"""For each ancestor, the container that the TrainJob's spec fills in."""

POD_AT = ("template", "spec", "template")
"""Where a replicated job has its pod template."""
_NOT_SUMMARISED = ("command", "args", "lifecycle", "workingDir")


class Release(IntEnum):
    """A minor release of Trainer v2. Their fields differ, although their API version doesn't."""

    V2_0 = 0
    V2_1 = 1
    V2_2 = 2
    V2_3 = 3

    def __str__(self) -> str:
        return f"Kubeflow Trainer v2.{self.value}"


LATEST = max(Release)


def release_of(crd: Json) -> Release | None:
    """Return the latest release whose fields the TrainJob CRD has."""
    version = TRAINJOB.api_version.rpartition("/")[2]
    served = (each for each in crd["spec"]["versions"] if each["name"] == version)
    spec = _schema_at(value_at(next(served, None), ("schema", "openAPIV3Schema")), "spec")
    if patches := _schema_at(spec, "runtimePatches"):
        job = _schema_at(patches, "trainingRuntimeSpec", "template", "spec", "replicatedJobs")
        newest = _schema_at(job, *POD_AT, "spec", "terminationGracePeriodSeconds")
        return Release.V2_3 if newest else Release.V2_2
    if _schema_at(spec, "podTemplateOverrides"):
        return Release.V2_1
    return Release.V2_0 if _schema_at(spec, "podSpecOverrides") else None


def _schema_at(schema: Any, *fields: str) -> Any:
    for field in fields:
        schema = value_at(value_at(schema, ("items",)) or schema, ("properties", field))
    return schema


def runtime_ref(job: Json) -> Ref:
    named = job["spec"]["runtimeRef"]
    kind = named.get("kind") or CLUSTER_TRAINING_RUNTIME.name
    namespace = job["metadata"]["namespace"] if kind == TRAINING_RUNTIME.name else ""
    return Ref(kind, namespace, named["name"])


def jobs_of(runtime: Json) -> list[Json]:
    """Return the replicated jobs in a runtime's spec."""
    return value_at(runtime, ("template", "spec", "replicatedJobs")) or []


def ancestor_of(job: Json) -> str:
    return value_at(job, ("template", "metadata", "labels", ANCESTOR)) or ""


def containers_of(job: Json) -> Iterator[Json]:
    for field in ("initContainers", "containers"):
        yield from value_at(job, (*POD_AT, "spec", field)) or ()


def without_values(variables: list[Json]) -> list[Json]:
    return [{key: item for key, item in each.items() if key != "value"} for each in variables]


def summary_of(runtime: Json) -> str:
    """Return a runtime's spec as JSON, without the commands and the values of variables.

    Those decide no placement, and a member's own may hold what its hub shouldn't see.
    """
    spec = orjson.loads(orjson.dumps(runtime.get("spec") or {}))
    for container in (each for job in jobs_of(spec) for each in containers_of(job)):
        for field in _NOT_SUMMARISED:
            container.pop(field, None)
        if "env" in container:
            container["env"] = without_values(container["env"])
    return orjson.dumps(spec, option=orjson.OPT_SORT_KEYS).decode()
