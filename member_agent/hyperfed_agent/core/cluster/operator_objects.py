"""Reads the operators' objects that decide where a job goes: training runtimes and RayClusters."""

from hyperfed.jsontypes import Json
from hyperfed.kinds.trainjob.runtimes import MAX_SUMMARY_BYTES, release_of, summary_of
from hyperfed.registry import RAYCLUSTER
from hyperfed_agent.core.cluster.readers import read_object_info
from hyperfed_agent.core.model import ObjectInfo, Ref

# A member stores whatever its CRD lets through.
_MISSHAPEN = (AttributeError, LookupError, TypeError)


def read_runtime(cluster: str, kind: Ref, obj: Json) -> ObjectInfo | None:
    """Returns None for a copy of the hub's runtime, which the hub knows best."""
    info = read_object_info(cluster, kind, obj)
    if info.ours:
        return None
    try:
        summary = summary_of(obj)
    except _MISSHAPEN:
        return info._replace(obstacle="is malformed")
    if len(summary.encode()) > MAX_SUMMARY_BYTES:
        return info._replace(obstacle=f"is over the limit of {MAX_SUMMARY_BYTES // 1024} KiB")
    return info if info.obstacle else info._replace(content=summary)


def read_release(crd: Json) -> str:
    """Returns "" if the CRD has the fields of no release."""
    release = release_of(crd)
    return "" if release is None else str(release.value)


def read_ray_cluster(cluster: str, kind: Ref, obj: Json) -> ObjectInfo:
    info = read_object_info(cluster, kind, obj)
    suspended = RAYCLUSTER.adapter.suspended({"spec": obj.get("spec")})
    return info._replace(obstacle=info.obstacle or "is suspended" * suspended, content="{}")
