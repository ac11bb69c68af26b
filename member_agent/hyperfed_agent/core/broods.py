"""The pods of each job, counted as they change."""

from collections import Counter
from dataclasses import dataclass, field

from hyperfed_agent.core.model import Cause, Owner, Pod, Ref
from hyperfed_agent.core.usage import Usage


@dataclass(slots=True)
class Brood:
    names: dict[str, None] = field(default_factory=dict)
    counts: dict[str, Counter[str]] = field(default_factory=dict)
    """By task, then by TaskReport field."""
    unbound: int = 0
    usage: Usage = field(default_factory=Usage)
    unscheduled: dict[str, Cause] = field(default_factory=dict)
    unstarted: dict[str, Cause] = field(default_factory=dict)

    def count(self, pod: Pod, sign: int) -> None:
        counts = self.counts.setdefault(pod.task, Counter())
        counts[pod.state] += sign
        if pod.node and pod.state in ("pending", "running", "unknown"):
            counts["bound"] += sign
        elif pod.state == "pending":
            self.unbound += sign

    def describe(self) -> str:
        first, others = next(iter(self.names)), len(self.names) - 1
        return f"pod {first} and {others} more" if others else f"pod {first}"


class Broods:
    def __init__(self) -> None:
        self._by_job: dict[Ref, dict[str, Brood]] = {}

    def of(self, ref: Ref, uid: str) -> Brood:
        return self._by_job.get(ref, {}).get(uid) or Brood()

    def any_under(self, ref: Ref) -> Brood | None:
        """Pods of any job that has or had this name."""
        return next(iter(self._by_job.get(ref, {}).values()), None)

    def pod_changed(self, owner: Owner, old: Pod | None, new: Pod | None) -> None:
        broods = self._by_job.setdefault(owner.ref, {})
        brood = broods.get(owner.uid) or broods.setdefault(owner.uid, Brood())
        brood.usage.pod_changed(old, new)
        if old:
            brood.count(old, -1)
            brood.unscheduled.pop(old.name, None)
            brood.unstarted.pop(old.name, None)
            if not new:
                del brood.names[old.name]
        if new:
            brood.count(new, 1)
            brood.names[new.name] = None
            if new.unscheduled:
                brood.unscheduled[new.name] = new.unscheduled
            if new.unstarted:
                brood.unstarted[new.name] = new.unstarted
        if not brood.names:
            del broods[owner.uid]
            if not broods:
                del self._by_job[owner.ref]
