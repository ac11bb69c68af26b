"""Rules that every kind of workload shares."""

from hyperfed.jsontypes import Json
from hyperfed.manifests.annotations import Options, check_options
from hyperfed.manifests.limits import MAX_PODS
from hyperfed.manifests.plain import mapping_at
from hyperfed.manifests.report import Report


def task_name(task: Json, position: int) -> str:
    """A task's name, or the one that Volcano gives it."""
    return task.get("name") or f"default{position}"


def check_annotations(obj: Json, report: Report) -> Options:
    return check_options(mapping_at(mapping_at(obj, "metadata"), "annotations"), report)


def check_pod_count(pods: int, path: str, report: Report) -> bool:
    if pods > MAX_PODS:
        report.error(path, f"{pods:,} pods are over the limit of {MAX_PODS:,} for a workload")
    return pods <= MAX_PODS
