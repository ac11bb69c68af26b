"""Says, with numbers, why a child's pods don't fit the nodes of one cluster."""

from collections import Counter
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from hyperfed.kinds.podsets import PodSet, PodShape
from hyperfed.pods import NodeRules
from hyperfed.quantity import format_quantity, is_extended
from hyperfed_hub.cache.kueue_quota import KueueQuota
from hyperfed_hub.cache.node_fit import FreeCapacity
from hyperfed_hub.cache.node_table import NodeTable, obstacle
from hyperfed_hub.model.text import counted
from hyperfed_hub.plugins.device_doubts import device_doubt
from hyperfed_hub.plugins.device_errors import device_shortage
from hyperfed_hub.plugins.shared_gpus.card_errors import card_shortage

_FLAVORS_EXPLAINED = 3
_RULES_KEPT = 64
_UNUSABLE: WeakKeyDictionary[NodeTable, dict[NodeRules, str]] = WeakKeyDictionary()
"""Without this cache, explaining one job would walk every node of the fleet."""


def fit_error(capacity: FreeCapacity, pod_sets: Sequence[PodSet]) -> str:
    """Words the reason of a `NoFit` from `ResourceFit`."""
    if not capacity.table.nodes:
        return "has no nodes"
    if capacity.quota and any(pod_set.shape.local_queue for pod_set in pod_sets):
        return _under_kueue(capacity, pod_sets)
    if any(pod_set.shape.claims for pod_set in pod_sets) and (
        doubt := device_doubt(capacity, pod_sets)
    ):
        return doubt
    rest, beside = capacity, ""
    for pod_set in sorted((s for s in pod_sets if s.pods), key=lambda s: capacity.slots(s.shape)):
        if capacity.slots(pod_set.shape) < pod_set.pods:
            return _shortage(capacity, pod_set) + _unusable(capacity, pod_set.shape)
        after, _, left = rest.fill(pod_set.shape, pod_set.pods)
        if left:
            return f"beside {beside}, {_shortage(rest, pod_set)}"
        rest, beside = after, f"{beside} and {pod_set.name}" if beside else f"task {pod_set.name}"
    return "its pods can't all be packed on the nodes"


def _under_kueue(capacity: FreeCapacity, pod_sets: Sequence[PodSet]) -> str:
    """Like pods are counted together, as `FreeCapacity.copies` counts them."""
    alike: dict[PodShape, PodSet] = {}
    for name, pods, shape in (pod_set for pod_set in pod_sets if pod_set.pods):
        known = alike.get(shape)
        both = known and PodSet(f"{known.name} and {name}", known.pods + pods, shape)
        alike[shape] = both or PodSet(name, pods, shape)
    rest, beside = capacity, ""
    for pod_set in sorted(alike.values(), key=lambda s: capacity.slots(s.shape) // s.pods):
        after, _, left = rest.fill(pod_set.shape, pod_set.pods)
        if left and rest.quota:
            return beside + _by_flavor(rest, rest.quota, pod_set)
        rest, beside = after, "beside its other pods, "
    return "its pods can't all be packed on the nodes"


def _by_flavor(capacity: FreeCapacity, quota: KueueQuota, pod_set: PodSet) -> str:
    if closed := quota.closed(pod_set.shape):
        return closed
    options, reasons = quota.setup.assignments(pod_set.shape), []
    # A flavor none of whose nodes the pods could use is worth no words, if there is another.
    usable = [each for each in options if capacity.table.ask(each.shape).nodes]
    for each in (usable or options)[:_FLAVORS_EXPLAINED]:
        if not (usable and (text := quota.shortfall(each, pod_set.pods))):
            text = fit_error(capacity, [pod_set._replace(shape=each.shape)])
            if each.shape.rules.selector != pod_set.shape.rules.selector:
                text = f"in flavor {' with '.join(each.flavors)}, {text}"
        reasons.append(text)
    return "; or ".join(dict.fromkeys(reasons))


def _amount(amount: int, resource: str) -> str:
    name = {"pods": "pod slot"}.get(resource, resource)
    return f"{format_quantity(amount, resource)} {name}"


def _shortage(capacity: FreeCapacity, pod_set: PodSet) -> str:
    shape, table = pod_set.shape, capacity.table
    nodes = table.eligible(table.rules_of(shape))
    if not nodes:
        return f"no node is usable for task {pod_set.name}"
    if text := card_shortage(capacity, pod_set):
        return text
    if of_devices := device_shortage(capacity, pod_set, nodes):
        return of_devices
    free = {resource: capacity.amounts(resource, nodes) for resource, _ in shape.requests}
    # The resource that allows the fewest pods is the one to name. Accelerators win ties.
    fits, _, resource, each = min(
        (sum(n * (amount // each) for amount, n in free[r]), not is_extended(r), r, each)
        for r, each in shape.requests
    )
    slots = capacity.slots(shape)
    if not table.totals[resource] and resource not in table.column:
        return f"needs {_amount(each * pod_set.pods, resource)}; no node has any"
    if fits == 0:
        most = format_quantity(max((amount for amount, _ in free[resource]), default=0), resource)
        return f"needs {_amount(each, resource)} on one node; the most free is {most}"
    text = f"has room for {slots} of the {counted(pod_set.pods, 'pod')} of task {pod_set.name}"
    if fits < pod_set.pods:
        total = format_quantity(sum(amount * n for amount, n in free[resource]), resource)
        wanted = _amount(each * pod_set.pods, resource)
        return f"{text}: they need {wanted}, {format_quantity(each, resource)} each; {total} free"
    if shape.avoids:
        return f"{text}, which must be on different nodes"
    asked = " and ".join(_amount(n, r) for r, n in shape.requests if r != "pods")
    if not slots:
        return f"needs {asked} on one node; none has all that free"
    return f"{text}: too few nodes have {asked} free together"


def _unusable(capacity: FreeCapacity, shape: PodShape) -> str:
    known, rules = _UNUSABLE.setdefault(capacity.table, {}), capacity.table.rules_of(shape)
    if rules not in known:
        if len(known) >= _RULES_KEPT:
            known.clear()
        known[rules] = _count_unusable(capacity.table, rules)
    return known[rules]


def _count_unusable(table: NodeTable, rules: NodeRules) -> str:
    typed = table.of_gpu_type(rules)
    causes = Counter(obstacle(node, rules) for n, node in enumerate(table.nodes) if typed >> n & 1)
    del causes[""]
    parts = [f"{counted(count, 'node')} {cause}" for cause, count in causes.most_common(4)]
    return f" ({', '.join(parts)})" if parts else ""
