"""Hands a gang's pods that have DRA claims over to the real kube-scheduler, which allocates them.

Admission gives such a pod to kube-scheduler behind a scheduling gate, which its own scheduler lifts
where it would bind. The gang's pods then start only once enough of them have nodes.
"""

from collections.abc import Iterable, Mapping

from hyperfed.jsontypes import Json
from hyperfed_sandbox.standin.objects import (
    COSCHEDULING,
    GROUP_NAME,
    Key,
    annotations,
    deleting,
    key_of,
)

GATE = "sandbox.hyperfed.io/gang"
SCHEDULER = "sandbox.hyperfed.io/scheduler"
"""Annotation: the scheduler that the pod named."""

APPLIES = (
    "has(object.spec.resourceClaims) && !has(object.spec.nodeName)"
    " && object.spec.schedulerName in ['volcano', 'scheduler-plugins-scheduler']"
)
"""The webhook's condition, in CEL."""

Gang = tuple[str, Key]
"""A PodGroup's kind and key."""


def handed_over(pod: Json) -> list[Json]:
    """The JSON Patch that admission applies."""
    spec = pod["spec"]
    values = {
        "/metadata/annotations": annotations(pod) | {SCHEDULER: spec["schedulerName"]},
        "/spec/schedulerName": "default-scheduler",
        "/spec/schedulingGates": [*(spec.get("schedulingGates") or ()), {"name": GATE}],
    }
    return [{"op": "add", "path": path, "value": value} for path, value in values.items()]


def gang_of(pod: Json) -> Gang | None:
    labels = pod["metadata"].get("labels") or {}
    names = {"PodGroup": annotations(pod).get(GROUP_NAME)}
    names |= {kind: labels.get(label) for kind, label in COSCHEDULING.items()}
    return next(((kind, (key_of(pod)[0], name)) for kind, name in names.items() if name), None)


def awaits_siblings(siblings: Iterable[Json], group: Mapping[str, Json]) -> bool:
    """Whether kube-scheduler has yet to bind pods without which the gang is too small."""
    live = [pod for pod in siblings if not deleting(pod)]
    unbound = [pod for pod in live if "nodeName" not in pod["spec"]]
    size = int((group.get("spec") or {}).get("minMember", 0))
    return len(live) - len(unbound) < size and any(SCHEDULER in annotations(p) for p in unbound)
