"""Says when pods with DRA claims were refused only because the hub can't be sure that they start.

kube-scheduler may well bind such pods, so their reason mustn't say that they can't fit.
"""

from collections.abc import Sequence

from hyperfed.kinds.podsets import PodSet
from hyperfed_hub.cache.dra.allocator import ErraticError, OrderError, SearchTooLongError
from hyperfed_hub.cache.dra.contention import Contention
from hyperfed_hub.cache.node_fit import FreeCapacity
from hyperfed_hub.plugins.device_errors import claim_fault

UNSURE = "its scheduler might leave a pod pending"
_RIGHT_ORDER = "it has room only if the pods are scheduled in the right order"
_SEPARATE = "give the tasks different devices or nodes"
_DOUBTS = {
    ErraticError: "its claims combine allocationMode: All with other requests or alternatives in a "
    "way that kube-scheduler 1.34 gets wrong; ask for a count",
    SearchTooLongError: "its claims have too many combinations of devices to try; simplify them",
    OrderError: "earlier pods could take the devices that later ones need; give the requests "
    "selectors that don't overlap",
}


def contention_error(at_risk: PodSet, *, gave_up: bool) -> str:
    bounded = ", as far as a bounded search can tell" if gave_up else ""
    return (
        f"{UNSURE}: {_RIGHT_ORDER}{bounded}; other tasks could take what task {at_risk.name} "
        f"needs; {_SEPARATE}"
    )


def device_doubt(capacity: FreeCapacity, pod_sets: Sequence[PodSet]) -> str:
    """Empty if the pods, which the hub couldn't fit, stay pending whatever the scheduler does."""
    doubts = []
    for pod_set in pod_sets:
        if pod_set.pods and capacity.slots(pod_set.shape) < pod_set.pods:
            if not (doubt := _doubt(capacity, pod_set)):
                return ""
            doubts.append(doubt)
    if doubts:
        return f"{UNSURE}: {doubts[0]}"
    if len(pod_sets) > 1 and Contention(capacity, pod_sets).may_all_fit():
        return f"{UNSURE}: {_RIGHT_ORDER}; {_SEPARATE}"
    return ""


def _doubt(capacity: FreeCapacity, pod_set: PodSet) -> str:
    """Why these pods might fit after all. Empty if even at best the nodes have too little room."""
    shape = pod_set.shape
    ask = capacity.ask(shape)
    if not (devices := ask.devices):
        return ""
    eligible = capacity.table.eligible(capacity.table.rules_of(shape))
    for claim in filter(None, (claim.shared for claim in shape.claims)):
        eligible &= capacity.reaching(claim)
    why, plain, at_best = claim_fault(capacity, devices, eligible), ask._replace(devices=None), [0]
    for free, bucket in capacity.buckets.items():
        if nodes := (bucket & eligible).bit_count():
            each, doubt = ask.per_node(free), devices.room(free).doubt
            if doubt and each < plain.per_node(free):
                each, why = plain.per_node(free), why or _DOUBTS[doubt]
            at_best.append(each if devices.shared else each * nodes)
    return why if (max if devices.shared else sum)(at_best) >= pod_set.pods else ""
