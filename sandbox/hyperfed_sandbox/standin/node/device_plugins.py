"""Simulates the GPU device plugins' refusals, which fail a pod that is already on its node."""

from hyperfed.jsontypes import Json
from hyperfed.pods import amounts
from hyperfed.quantity import UNIT
from hyperfed.sharing.cards import GPU, SCHEMES
from hyperfed.sharing.units import RENAMED, STRATEGY
from hyperfed_sandbox.standin.objects import annotations


def refusal(pod: Json, node: Json) -> str:
    """Why the node's device plugin gives the pod no GPUs, or "" if it does."""
    mps = (node["metadata"].get("labels") or {}).get(STRATEGY) == "mps"
    for container in pod["spec"]["containers"] if mps or annotations(node) else ():
        limits = amounts((container.get("resources") or {}).get("limits"))
        if mps and max(limits.get(GPU, 0), limits.get(GPU + RENAMED, 0)) > UNIT:
            return "a container may have only one replica of a GPU that MPS shares"
        for scheme in SCHEMES.values():
            served = scheme.node_annotation in annotations(node) and limits.get(scheme.cards)
            if served and scheme.pod_annotation not in annotations(pod):
                return f"{scheme.scheduler} has chosen no card for this pod"
    return ""
