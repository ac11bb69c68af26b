"""Builds the manifest that runs an ended job again, and names it."""

import re
from collections.abc import Iterator
from itertools import count

from hyperfed import marks
from hyperfed.edits.differences import editable
from hyperfed.errors import InvalidError
from hyperfed.jsontypes import Json
from hyperfed.resources import Resource

_NUMBERED = re.compile(r"(.+)-run([0-9]{1,9})")


def check_rerun(job: Resource) -> None:
    named, labels = f"{job.type.key}/{job.name}", job.metadata.labels
    if not job.type.runs:
        raise InvalidError(f"only a job or a flow can be run again, and not a {job.type.key}")
    if array := labels.get(marks.ARRAY_NAME):
        raise InvalidError(f"{named} is a task of the array {array}; retry or rerun that")
    if flow := labels.get(marks.FLOW):
        flow = flow.partition(".")[2]
        raise InvalidError(f"{named} is a step of the flow {flow}; retry or rerun that")
    if job.status.phase not in ("Completed", "Failed"):
        raise InvalidError(f"{named} is {job.status.phase}; only what has ended can be run again")


def rerun_names(name: str) -> Iterator[str]:
    """Yield `sft-run2`, `sft-run3` and so on. A name that has such a number counts on from it."""
    match = _NUMBERED.fullmatch(name)
    stem, last = (match[1], int(match[2])) if match else (name, 1)
    return (f"{stem}-run{number}" for number in count(last + 1))


def rerun_manifest(job: Resource, name: str) -> Json:
    obj = editable(job.to_dict())
    obj["metadata"]["name"] = name
    obj["metadata"].pop("generateName", None)
    obj["metadata"].get("annotations", {}).pop(marks.SUSPEND, None)
    return obj
