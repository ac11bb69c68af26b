"""Admits waiting Workloads in order, and preempts others for them, as Kueue's scheduler does."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from hyperfed import selectors
from hyperfed.jsontypes import Json
from hyperfed_sandbox.standin.kueue.flavors import Assignment, FlavorAssigner, Mode
from hyperfed_sandbox.standin.kueue.quota import Node, Usage, build_tree, usage_of
from hyperfed_sandbox.standin.kueue.workloads import (
    admission_of,
    evicted,
    holds,
    saving,
    with_condition,
    with_status,
    without_quota,
)
from hyperfed_sandbox.standin.objects import Key, condition, created_at, deleting, key_of
from hyperfed_sandbox.standin.plan import Plan, Write


@dataclass(frozen=True, slots=True)
class Objects:
    """Kueue's objects in one cluster. Those without a namespace go by their names."""

    workloads: list[Json]
    local_queues: Mapping[Key, Json]
    cluster_queues: Mapping[str, Json]
    cohorts: Mapping[str, Json]
    flavors: Mapping[str, Json]
    namespaces: Mapping[str, Json]

    def local_queue(self, workload: Json) -> Json | None:
        return self.local_queues.get((key_of(workload)[0], workload["spec"].get("queueName", "")))

    def missing_flavors(self, queue: Json) -> list[str]:
        groups = queue["spec"].get("resourceGroups") or ()
        names = (flavor["name"] for group in groups for flavor in group["flavors"])
        return [name for name in names if name not in self.flavors]


def stop_policy(queue: Json) -> str:
    """Empty unless the queue is stopped."""
    policy = queue["spec"].get("stopPolicy", "None")
    return "" if policy == "None" else str(policy)


def _priority(workload: Json) -> int:
    return int(workload["spec"].get("priority", 0))


def _rank(workload: Json) -> tuple[int, float, Key]:
    return -_priority(workload), created_at(workload), key_of(workload)


def _waits(workload: Json) -> bool:
    held_back = condition(workload, "Requeued").get("status") == "False"
    over = holds(workload, "Finished") or deleting(workload)
    return workload["spec"].get("active", True) and not (
        admission_of(workload) or held_back or over
    )


def schedule(objects: Objects, now: float) -> Plan:
    return Plan().then(*_Cycle(objects, now).writes())


class _Cycle:
    def __init__(self, objects: Objects, now: float) -> None:
        self.objects, self.now = objects, now
        self.nodes = build_tree(objects.cluster_queues, objects.cohorts, objects.workloads)
        self.blocked: set[str] = set()
        """The StrictFIFO queues whose first Workload waits."""
        self.preempted: set[Key] = set()

    def writes(self) -> Iterator[Write]:
        queues, lines = self.objects.cluster_queues, defaultdict[str, deque[Json]](deque)
        for workload in sorted(filter(_waits, self.objects.workloads), key=_rank):
            queue, fault = self._queue_of(workload)
            if fault:
                new = without_quota(workload, "Inadmissible", fault, self.now)
                yield from saving("Workload", workload, new)
            else:
                lines[key_of(queue)[1]].append(workload)
        while heads := [(n, line.popleft()) for n, line in lines.items() if line]:
            heads.sort(key=lambda head: (self._borrows(*head), _rank(head[1])))
            for name, workload in (head for head in heads if head[0] not in self.blocked):
                yield from self._try(workload, queues[name])

    def _borrows(self, name: str, workload: Json) -> bool:
        node, queue = self.nodes[name], self.objects.cluster_queues[name]
        assigner = FlavorAssigner(queue, node, self.objects.flavors)
        wanted = assigner.assign(workload["spec"]["podSets"]).usage
        return any(node.usage[key] + amount > node.quota(key) for key, amount in wanted.items())

    def _queue_of(self, workload: Json) -> tuple[Json, str]:
        objects, own = self.objects, workload["spec"].get("queueName")
        if not (local := objects.local_queue(workload)):
            return {}, f"LocalQueue {own} doesn't exist"
        if stop_policy(local):
            return {}, f"LocalQueue {own} is inactive"
        if not (queue := objects.cluster_queues.get(name := local["spec"]["clusterQueue"])):
            return {}, f"ClusterQueue {name} doesn't exist"
        if stop_policy(queue) or objects.missing_flavors(queue):
            return {}, f"ClusterQueue {name} is inactive"
        selector = queue["spec"].get("namespaceSelector")
        labels = objects.namespaces[key_of(workload)[0]]["metadata"].get("labels") or {}
        if selector is None or not selectors.matches(selectors.from_object(selector), labels):
            return {}, "workload namespace doesn't match ClusterQueue selector"
        return queue, ""

    def _try(self, workload: Json, queue: Json) -> Iterator[Write]:
        node = self.nodes[name := key_of(queue)[1]]
        assignment, victims = self._assign(workload, queue, node)
        if assignment.mode is Mode.FIT or victims:
            # For a preemptor, this keeps the quota from the Workloads behind it.
            node.usage.update(assignment.usage)
        if assignment.mode is Mode.FIT:
            yield Write("status", "Workload", self._admitted(workload, name, assignment))
            return
        if queue["spec"].get("queueingStrategy") == "StrictFIFO":
            self.blocked.add(name)
        message = "; ".join(assignment.messages)
        message += f". Pending the preemption of {len(victims)} workload(s)" if victims else ""
        yield from saving(
            "Workload", workload, without_quota(workload, "Pending", message, self.now)
        )
        for victim in victims:
            if not (holds(victim, "Evicted") or key_of(victim) in self.preempted):
                self.preempted.add(key_of(victim))
                yield Write("status", "Workload", self._preempted(victim, workload, name))

    def _assign(self, workload: Json, queue: Json, node: Node) -> tuple[Assignment, list[Json]]:
        assigner = FlavorAssigner(queue, node, self.objects.flavors)
        first, *others = workload["spec"]["podSets"]
        whole = assigner.assign([first, *others])
        if whole.mode is Mode.FIT:
            return whole, []
        if whole.mode is Mode.PREEMPT and (victims := self._victims(workload, queue, whole.usage)):
            return whole, victims
        for count in reversed(range(first.get("minCount", first["count"]), first["count"])):
            if (part := assigner.assign([first | {"count": count}, *others])).mode is Mode.FIT:
                return part, []
        return whole, []

    def _victims(self, workload: Json, queue: Json, wanted: Usage) -> list[Json]:
        """Take candidates out until the Workload fits, and then put back those that can stay."""
        own = self.nodes[key_of(queue)[1]]
        scarce = [key for key, amount in wanted.items() if amount > own.available(key)]
        within_nominal = all(own.usage[key] + wanted[key] <= own.quota(key) for key in scarce)

        def fits() -> bool:
            return all(amount <= own.available(key) for key, amount in wanted.items())

        def node_of(victim: Json) -> Node:
            return self.nodes[admission_of(victim)["clusterQueue"]]

        victims = []
        for other in self._candidates(workload, queue):
            node, usage = node_of(other), usage_of(other)
            allowed = node is own or (within_nominal and node.borrows(scarce))
            if allowed and not fits() and any(usage[key] for key in scarce):
                node.usage.subtract(usage)
                victims.append(other)
        enough, needed = fits(), []
        for victim in reversed(victims):
            node_of(victim).usage.update(usage_of(victim))
            if enough and not fits():
                node_of(victim).usage.subtract(usage_of(victim))
                needed.append(victim)
        for victim in needed:
            node_of(victim).usage.update(usage_of(victim))
        return needed

    def _candidates(self, workload: Json, queue: Json) -> list[Json]:
        own, policies = self.nodes[key_of(queue)[1]], queue["spec"].get("preemption") or {}
        ranked = []
        for other in self.objects.workloads:
            node = self.nodes.get(admission_of(other).get("clusterQueue", ""))
            if not node or node.root is not own.root:
                continue
            policy = policies.get("withinClusterQueue" if node is own else "reclaimWithinCohort")
            lower = _priority(other) < _priority(workload)
            newer = _priority(other) == _priority(workload) and created_at(other) > created_at(
                workload
            )
            rules = {
                "Any": True,
                "LowerPriority": lower,
                "LowerOrNewerEqualPriority": lower or newer,
            }
            if rules.get(policy or "Never"):
                order = not holds(other, "Evicted"), node is own, _priority(other)
                ranked.append(((*order, -created_at(other)), other))
        return [other for _, other in sorted(ranked, key=lambda pair: pair[0])]

    def _admitted(self, workload: Json, queue: str, assignment: Assignment) -> Json:
        now, message = self.now, f"Quota reserved in ClusterQueue {queue}"
        admission = {"clusterQueue": queue, "podSetAssignments": assignment.pod_sets}
        workload = with_status(workload, admission=admission)
        for kind in (kind for kind in ("Evicted", "Preempted") if holds(workload, kind)):
            before = f"Previously: {condition(workload, kind)['message']}"
            workload = with_condition(workload, kind, False, "QuotaReserved", before, now)
        workload = with_condition(workload, "QuotaReserved", True, "QuotaReserved", message, now)
        return with_condition(workload, "Admitted", True, "Admitted", "it is admitted", now)

    def _preempted(self, victim: Json, preemptor: Json, queue: str) -> Json:
        own = admission_of(victim)["clusterQueue"] == queue
        reason = "InClusterQueue" if own else "InCohortReclamation"
        message = (
            f"Preempted for the workload with the UID {preemptor['metadata']['uid']} ({reason})"
        )
        victim = with_condition(victim, "Preempted", True, reason, message, self.now)
        return evicted(victim, "Preempted", message, self.now)
