"""Reports Kueue's queues, cohorts, flavors and priority classes to the hub, as fixtures."""

from typing import NamedTuple

from hyperfed import marks, selectors
from hyperfed.jsontypes import Json
from hyperfed.kueue import fixtures
from hyperfed.selectors import Selector
from hyperfed.shortening import shortened
from hyperfed.v1 import member_pb2 as pb
from hyperfed_agent.core import ownership
from hyperfed_agent.core.model import Ref
from hyperfed_agent.core.outbox import Outbox

_INSTALLATION = Ref(fixtures.GROUP, fixtures.INSTALLATION)
_UNMANAGED = Ref(fixtures.GROUP, fixtures.UNMANAGED)
_OPT_OUT = ("hyperfed.io/kueue", "ignore")
"""The label by which a member's owner has the hub's jobs in a namespace go without Kueue."""


class KueueObject(NamedTuple):
    ref: Ref
    content: str
    cluster_queue: str = ""
    """Of a LocalQueue."""
    namespaces: Selector | None = None
    """Those that a ClusterQueue admits. None admits none, as in Kueue."""


class NamespaceLabels(NamedTuple):
    name: str
    labels: dict[str, str]


def read_object(kind: Ref, obj: Json) -> KueueObject | None:
    """Returns None for an object that Kueue's CRDs should have refused."""
    spec = obj.get("spec") or {}
    try:
        selector = spec.get("namespaceSelector")
        return KueueObject(
            ownership.ref_of(Ref(fixtures.GROUP, kind.kind), obj),
            fixtures.content_of(kind.kind, obj),
            spec.get("clusterQueue", ""),
            None if selector is None else selectors.from_object(selector),
        )
    except (AttributeError, LookupError, TypeError, ValueError):
        return None


def read_namespace(obj: Json) -> NamespaceLabels:
    return NamespaceLabels(obj["metadata"]["name"], obj["metadata"].get("labels") or {})


class KueueQueues:
    def __init__(self, outbox: Outbox) -> None:
        self._fixtures = outbox.fixtures
        self._local_queues: dict[Ref, KueueObject] = {}
        self._selectors: dict[str, Selector | None] = {}
        self._labels: dict[str, dict[str, str]] = {}

    def installed(self, trouble: str | None) -> None:
        """Say why the agent can't read Kueue's objects, or "". None means it has no Kueue."""
        self._put(_INSTALLATION, trouble is not None, shortened(trouble or ""))

    def object_changed(self, old: KueueObject | None, new: KueueObject | None) -> None:
        if not (obj := new or old):
            return
        if new and new.ref.kind == fixtures.LOCAL_QUEUE:
            self._local_queues[new.ref] = new
            self._judge(new)
            return
        self._local_queues.pop(obj.ref, None)
        self._put(obj.ref, bool(new), content=obj.content)
        if obj.ref.kind == fixtures.CLUSTER_QUEUE:
            self._selectors.pop(obj.ref.name, None)
            self._selectors |= {new.ref.name: new.namespaces} if new else {}
            self._judge(
                *(q for q in self._local_queues.values() if q.cluster_queue == obj.ref.name)
            )

    def namespace_changed(self, old: NamespaceLabels | None, new: NamespaceLabels | None) -> None:
        if not (namespace := new or old):
            return
        self._labels.pop(name := namespace.name, None)
        self._labels |= {name: new.labels} if new else {}
        # A Namespace from the hub has the labels of the hub's users, who may not waive the quota.
        ignored = new and _OPT_OUT in new.labels.items() and marks.MANAGED not in new.labels
        self._put(_UNMANAGED.at(name), bool(ignored))
        self._judge(*(queue for ref, queue in self._local_queues.items() if ref.namespace == name))

    def _judge(self, *local_queues: KueueObject) -> None:
        for ref, content, target, _ in local_queues:
            selector, obstacle = self._selectors.get(target), ""
            if selector is None or not selectors.matches(
                selector, self._labels.get(ref.namespace, {})
            ):
                obstacle = (
                    f"points to the ClusterQueue {target}, "
                    f"whose namespaceSelector doesn't match the namespace {ref.namespace}"
                )
            self._put(ref, True, obstacle, content)

    def _put(self, ref: Ref, exists: bool, obstacle: str = "", content: str = "") -> None:
        fixture = pb.Fixture(object=ref.to_proto(), obstacle=obstacle, content=content)
        self._fixtures.put(ref, fixture if exists else None)
