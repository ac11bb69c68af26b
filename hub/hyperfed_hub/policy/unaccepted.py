"""Objects of the control cluster that the hub hasn't accepted, and the work that waits for them.

kubectl stores objects one by one. Without this, a job would start beside its refused policy.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from hyperfed.jsontypes import Json
from hyperfed.kinds.podsets import Ref
from hyperfed.kinds.workload import Workload
from hyperfed_hub.model.records import Placement
from hyperfed_hub.policy.propagation import Subject, closeness


@dataclass(frozen=True, slots=True)
class Unaccepted:
    """It concerns the workloads that it selects, those that name it, and the one that it is."""

    kind: str
    namespace: str
    name: str
    fault: str
    """Empty if the hub has yet to check it."""
    selectors: list[Json] | None = None
    everything: bool = False
    """It is a policy that may select anything in its reach."""
    uid: str = ""

    def __str__(self) -> str:
        named = f"{self.kind} {self.name}"
        if not self.fault:
            return f"waits for {named}, which the hub hasn't accepted yet"
        if self.uid:
            return f"waits, since the last edit of {named} is refused: {self.fault}"
        return f"waits for {named}, which is refused: {self.fault}"

    def concerns(self, workload: Workload) -> bool:
        if self.namespace not in ("", workload.namespace):
            return False
        if self.uid or self.everything:
            return self.everything or self.uid == workload.uid
        if self.selectors:
            return closeness(self.selectors, _subjects(workload)) > 0
        ref = Ref(self.kind, self.namespace, self.name)
        return any(
            ref in template.references or ref == ("Queue", "", template.queue)
            for template in (group.template for group in workload.groups.values())
        )

    def blocks(self, workload: Workload, placement: Placement) -> bool:
        """A job that has begun goes on as it was, whatever is wrong with an edit of it."""
        begun = placement.children or placement.spent_attempts
        return not (self.uid and begun) and self.concerns(workload)


def _subjects(workload: Workload) -> Iterator[Subject]:
    kind, namespace = workload.kind, workload.namespace
    yield Subject(kind.api_version, kind.name, namespace, workload.name, workload.labels)
    for group in workload.groups.values():
        child, labels = group.template.manifest, group.template.labels
        for name in map(group.object_name, range(max(group.replicas, 1))):
            yield Subject(child["apiVersion"], child["kind"], namespace, name, labels)
