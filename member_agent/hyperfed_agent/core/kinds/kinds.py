"""Says which kinds are workloads, and picks the reader for each."""

from functools import lru_cache

from hyperfed import registry
from hyperfed.errors import InvalidError
from hyperfed.jsontypes import Json
from hyperfed_agent.core.kinds import generic, vcjob
from hyperfed_agent.core.model import Job, Ref
from hyperfed_agent.core.resources import POD_GROUPS


@lru_cache(maxsize=4096)
def runnable(kind: Ref) -> bool:
    """Whether it is a built-in workload, or one that a user could define."""
    if builtin := registry.builtin_kind(kind.api_version, kind.kind):
        return builtin.runs_on_members
    try:
        registry.defined_kind(kind.api_version, kind.kind)
    except InvalidError:
        return False
    return kind not in POD_GROUPS


@lru_cache(maxsize=4096)
def definable(kind: Ref) -> bool:
    """Whether it is a custom resource that only a user's definition could make a workload."""
    custom = "." in kind.api_version
    return custom and runnable(kind) and not registry.builtin_kind(kind.api_version, kind.kind)


def read_job(cluster: str, kind: Ref, obj: Json) -> Job:
    return vcjob.read(cluster, obj) if kind == vcjob.TYPE else generic.read(cluster, kind, obj)
