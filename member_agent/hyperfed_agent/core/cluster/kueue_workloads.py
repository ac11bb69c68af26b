"""Follows Kueue's Workloads: what each ClusterQueue has reserved, and how each attempt stands.

Usage is added up from the Workloads and not read from a ClusterQueue's status, which lags. So a
report never counts an attempt's quota in one place and not in the other.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from hyperfed.jsontypes import Json
from hyperfed.pods import amounts
from hyperfed.v1 import member_pb2 as pb
from hyperfed_agent.core.model import Attempt, Cause, cause
from hyperfed_agent.core.outbox import Outbox
from hyperfed_agent.core.state.child import Child
from hyperfed_agent.core.state.index import AttemptIndex
from hyperfed_agent.core.state.pod_index import JobPods

_JOB_UID = "kueue.x-k8s.io/job-uid"
_GIVEN_UP = ("DeactivatedDueToAdmissionCheck", "DeactivatedDueToRequeuingLimitExceeded")
"""Kueue has deactivated the Workload because it can't run it, and not because anyone asked."""
_PRECEDENCE = (
    pb.KUEUE_STATE_EVICTED,
    pb.KUEUE_STATE_DEACTIVATED,
    pb.KUEUE_STATE_ADMITTED,
    pb.KUEUE_STATE_WAITING,
)
"""A job with several Workloads, such as a LeaderWorkerSet, has the first state that any has."""

_Amounts = Mapping[tuple[str, str], int]
"""By flavor and resource."""


class Workload(NamedTuple):
    name: str
    """With its namespace."""
    owner_uid: str
    """That of its job or, for a Deployment, of its one pod."""
    of_pod: bool
    state: pb.KueueState.ValueType
    why: Cause | None
    cluster_queue: str
    reserved: _Amounts


def read_workload(obj: Json) -> Workload | None:
    """Returns None for one that is finished, or that Kueue's CRD should have refused."""
    try:
        metadata, status = obj["metadata"], obj.get("status") or {}
        conditions = {each["type"]: each for each in status.get("conditions") or ()}
        if _holds(conditions, "Finished"):
            return None
        owner: Json = next(iter(metadata.get("ownerReferences") or ()), {})
        return Workload(
            f"{metadata.get('namespace')}/{metadata['name']}",
            (metadata.get("labels") or {}).get(_JOB_UID) or owner.get("uid", ""),
            owner.get("kind") == "Pod",
            *_state(obj, conditions),
            (status.get("admission") or {}).get("clusterQueue", ""),
            _reserved(status),
        )
    except (AttributeError, LookupError, TypeError, ValueError):
        return None


def _holds(conditions: Json, kind: str) -> bool:
    return bool(conditions.get(kind, {}).get("status") == "True")


def _state(obj: Json, conditions: Json) -> tuple[pb.KueueState.ValueType, Cause | None]:
    evicted = conditions["Evicted"] if _holds(conditions, "Evicted") else {}
    why = cause(evicted.get("reason", ""), evicted.get("message", ""))
    if obj["spec"].get("active") is False and why.reason not in _GIVEN_UP:
        words = why.message if why.reason.startswith("Deactivated") else "spec.active is false"
        message = f"Kueue's Workload {obj['metadata']['name']} is inactive: {words}"
        return pb.KUEUE_STATE_DEACTIVATED, cause("Deactivated", message)
    # After a reactivation, the condition stays until the Workload has quota again.
    if evicted and (why.reason in _GIVEN_UP or not why.reason.startswith("Deactivated")):
        return pb.KUEUE_STATE_EVICTED, why
    if _holds(conditions, "Admitted") and not evicted:
        return pb.KUEUE_STATE_ADMITTED, None
    words = conditions.get("QuotaReserved", {}).get("message") or "it has yet to be looked at"
    if _holds(conditions, "QuotaReserved"):
        checks = obj["status"].get("admissionChecks") or ()
        pending = (each for each in checks if each.get("state") != "Ready")
        said = [f"admission check {each['name']}: {each.get('message', '')}" for each in pending]
        words = "; ".join([words, *said])
    return pb.KUEUE_STATE_WAITING, cause("NotAdmitted", f"Kueue hasn't admitted it: {words}")


def _reserved(status: Json) -> _Amounts:
    done = {each["name"]: each["count"] for each in status.get("reclaimablePods") or ()}
    reserved = Counter[tuple[str, str]]()
    for pod_set in (status.get("admission") or {}).get("podSetAssignments") or ():
        count, flavors = pod_set.get("count") or 1, pod_set.get("flavors") or {}
        left = max(count - done.get(pod_set["name"], 0), 0)
        for resource, amount in amounts(pod_set.get("resourceUsage")).items():
            if resource in flavors:
                reserved[flavors[resource], resource] += amount * left // count
    return +reserved


def _usage(queue: str, used: _Amounts) -> pb.QueueUsage:
    entries = (
        pb.FlavorUsage(flavor=flavor, resource=resource, amount=min(amount, 2**63 - 1))
        for (flavor, resource), amount in sorted(used.items())
    )
    return pb.QueueUsage(cluster_queue=queue, used=entries)


def _reservations(workloads: Iterable[Workload]) -> Iterator[pb.QueueUsage]:
    totals = defaultdict[str, Counter[tuple[str, str]]](Counter)
    for workload in workloads:
        totals[workload.cluster_queue].update(workload.reserved)
    return (_usage(queue, used) for queue, used in sorted(totals.items()) if used)


class KueueWorkloads:
    def __init__(self, index: AttemptIndex, outbox: Outbox) -> None:
        self._index, self._outbox = index, outbox
        self._used = defaultdict[str, Counter[tuple[str, str]]](Counter)
        self._by_owner: dict[str, dict[str, Workload]] = {}
        self._of_pods = 0
        self._attempts: dict[str, Attempt] = {}
        """For the owners in `_by_owner` that are pods of ours."""

    def changed(self, old: Workload | None, new: Workload | None) -> None:
        for workload, sign in ((old, -1), (new, 1)):
            if workload:
                self._count(workload, sign)
        owners = {workload.owner_uid for workload in (old, new) if workload}
        for uid in owners:
            child = self._index.child_with_uid(uid)
            if key := child.key if child else self._attempts.get(uid):
                self._index.workqueue.touch(key)
            elif new and new.of_pod and not old:
                self._touch_unplaced()
            if not self._by_owner[uid]:
                del self._by_owner[uid]
                self._attempts.pop(uid, None)

    def _touch_unplaced(self) -> None:
        """A pod's Workload doesn't name its job, but the pod has no node until it is admitted."""
        for child in self._index.children.values():
            if child.lives and self._index.pods_of(child).unbound:
                self._index.workqueue.touch(child.key)

    def _count(self, workload: Workload, sign: int) -> None:
        own = self._by_owner.setdefault(workload.owner_uid, {})
        if sign > 0:
            own[workload.name] = workload
        else:
            del own[workload.name]
        self._of_pods += sign * workload.of_pod
        if workload.reserved:
            used = self._used[queue := workload.cluster_queue]
            used.update({key: sign * amount for key, amount in workload.reserved.items()})
            self._outbox.queue_usage.put(queue, _usage(queue, +used))

    def reconcile(self, child: Child, job_pods: JobPods) -> None:
        """Note on the child how it stands with Kueue."""
        owners = [child.record.uid] if child.record.uid else []
        for pod in job_pods.pods.values() if self._of_pods else ():
            if pod.instance in self._by_owner:
                owners.append(pod.instance)
                self._attempts[pod.instance] = child.key
        own = [workload for uid in owners for workload in self._by_owner.get(uid, {}).values()]
        own.sort(key=lambda workload: (_PRECEDENCE.index(workload.state), workload.name))
        child.kueue_cause = next((workload.why for workload in own if workload.why), None)
        child.kueue = None
        if own:
            child.kueue = pb.KueueStatus(state=own[0].state, reserved=_reservations(own))
