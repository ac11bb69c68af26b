"""Checks that an object which is otherwise valid can be an array."""

from copy import deepcopy

import orjson

from hyperfed.arrays.indexes import parse_array
from hyperfed.arrays.tasks import ANNOTATION, INDEX_VARIABLE, TaskId
from hyperfed.jsontypes import Json
from hyperfed.kinds.reading import parts_of
from hyperfed.manifests.validation.annotations import path_of
from hyperfed.manifests.validation.metadata import given_name
from hyperfed.manifests.validation.names import MAX_LABEL
from hyperfed.manifests.validation.report import Report, show
from hyperfed.manifests.validation.schema import Schema
from hyperfed.registry import TRAINJOB, Kind

MAX_BYTES = 256 << 10


def check_array(obj: Json, kind: Kind, schema: Schema, report: Report) -> None:
    path = path_of("array")
    if not kind.workload:
        hint = "apply the array as a job of its own"
        report.error(path, "a flow's step can't be an array", hint)
    elif kind.adapter.is_service(obj):
        report.error(path, f"is for jobs that run to completion, and this {kind.name} never does")
    elif kind is not TRAINJOB and not any(part.spec_at for part in parts_of(obj)):
        report.error(path, f"this {kind.name} has no pod template that could get {INDEX_VARIABLE}")
    elif len(orjson.dumps(obj)) > MAX_BYTES:
        message = f"an array may have at most {MAX_BYTES >> 10} KiB, since each task is a copy"
        report.error(path, message, "move large content into a ConfigMap")
    else:
        _check_task_names(obj, schema, report)


def _check_task_names(obj: Json, schema: Schema, report: Report) -> None:
    """The kind's own rules judge the longest name, since operators derive names from it."""
    path, name = given_name(obj)
    last = parse_array(obj["metadata"]["annotations"][ANNOTATION]).indexes.last
    longest, task, found = TaskId(name, "", 1, last).name, deepcopy(obj), Report()
    task["metadata"]["name"] = longest
    if schema.rules:
        schema.rules(task, found)
    faults = [problem.message for problem in found.errors if problem.path == "metadata.name"]
    if len(longest) > MAX_LABEL:
        faults.append(f"is longer than {MAX_LABEL} characters")
    if faults:
        message = f"is too long for an array: the name of its last task, like {show(longest)}, "
        report.error(path, message + faults[0])
