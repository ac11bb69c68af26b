"""Builds a cluster's status: whether it is in touch, and its nodes and resources in numbers."""

from datetime import datetime

from hyperfed.jsontypes import Json
from hyperfed.quantity import format_quantity, is_accelerator
from hyperfed.sharing.cards import is_card
from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.model.text import timestamp
from hyperfed_hub.plugins.topology.reasons import numbered

_REPORTED = (
    "kubernetesVersion",
    "nodes",
    "resources",
    "kueue",
    "gpuTypes",
    "networkTiers",
    "allowedNamespaces",
    "allowedKinds",
    "allowedPrivileges",
    "allowsExec",
)
_MOST_GPU_TYPES = 64
_QUEUES_SHOWN = 100
_CANNOT_READ = "its agent can't read the API server"


def cluster_status(member: ClusterInfo | None, last: Json, now: float) -> Json:
    """`last` is the previous status. Its numbers stand while the agent is away."""
    status: Json = {key: last[key] for key in _REPORTED if key in last}
    if member and (member.nodes or member.connected):
        status = {"kubernetesVersion": member.info.kubernetes_version, **_capacity(member)}
        allowance = member.info.allowance
        lists = {
            "allowedNamespaces": allowance.namespaces,
            "allowedKinds": allowance.kinds,
            "allowedPrivileges": allowance.privileges,
        }
        lists["networkTiers"] = tuple(map(numbered, member.info.topology.tiers))
        status |= {key: list(words) for key, words in lists.items() if words}
        status |= {"allowsExec": True} if allowance.exec else {}
        if setup := member.kueue and member.kueue.setup:
            status["kueue"] = {
                "clusterQueues": setup.cluster_queues[:_QUEUES_SHOWN],
                "trouble": setup.trouble,
            }
    if member and member.ready and member.info.journal_trouble:
        phase, message = "Degraded", f"its agent {member.info.journal_trouble}"
    elif member and member.ready:
        phase, message = "Ready", ""
    elif member and member.info.trouble:
        phase, message = "Degraded", f"{_CANNOT_READ}: {member.info.trouble}"
    elif status:
        phase, message = "Disconnected", "its agent is not connected"
    else:
        phase, message = "Joining", "its agent has not reported yet"
    since = last["conditions"][0]["lastTransitionTime"] if last.get("phase") == phase else None
    condition = {
        "type": "Ready",
        "status": str(phase == "Ready"),
        "reason": phase,
        "message": message,
        "lastTransitionTime": since or timestamp(now),
    }
    return status | {"phase": phase, "conditions": [condition]}


def _capacity(member: ClusterInfo) -> Json:
    capacity = member.free_capacity()
    table = capacity.table
    bits = "".join("1" if n.ready and not n.unschedulable else "0" for n in reversed(table.nodes))
    usable = int(bits or "0", 2) & table.real

    def free(resource: str) -> int:
        closed = is_accelerator(resource) and not member.takes_work
        return 0 if closed else capacity.total(resource, usable)

    resources = {
        name: {"total": format_quantity(total, name), "free": format_quantity(free(name), name)}
        for name, total in sorted(table.totals.items())
        if total and not is_card(name)
    }
    return {
        "nodes": {"total": len(member.nodes), "ready": usable.bit_count()},
        "resources": resources,
        **({"gpuTypes": sorted(table.gpu_types)[:_MOST_GPU_TYPES]} if table.gpu_types else {}),
    }


def lost_at(status: Json) -> float | None:
    """Since when a stored status says that the cluster isn't ready."""
    if status["phase"] == "Ready":
        return None
    return datetime.fromisoformat(status["conditions"][0]["lastTransitionTime"]).timestamp()


def silent_since(status: Json, now: float) -> float | None:
    """When the cluster's figures were last current, or None if they still are."""
    cannot_read = status["conditions"][0]["message"].startswith(_CANNOT_READ)
    if not (cannot_read or status["phase"] == "Disconnected"):
        return None
    heard: float = now - status.get("reportAgeSeconds", 0)
    return min(lost_at(status) or now, heard)
