"""Derives each cluster's assignments from stored placements, and tracks which are unsent."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from operator import attrgetter

from hyperfed.jsontypes import Json
from hyperfed.kinds.podsets import Ref
from hyperfed.kinds.services import ServiceIndex
from hyperfed.registry import CLUSTER, SERVICE
from hyperfed.transport import PART_BYTES
from hyperfed.v1 import gateway_pb2
from hyperfed_hub.assignments.manifests import Intent, Order, orders
from hyperfed_hub.model.records import Child
from hyperfed_hub.model.reports import AttemptId
from hyperfed_hub.policy.catalog import Catalog
from hyperfed_services.gateway.device_selectors import DeviceSelectors
from hyperfed_services.runtime.clock import Clock
from hyperfed_services.runtime.pacing import Wake
from hyperfed_services.store.indexer import Delta
from hyperfed_services.store.listers import Listers
from hyperfed_services.wire import agent_messages

_ORDER_FIELDS = attrgetter("name", "template", "revision", "fence", "end", "pod_limits")
"""The fields of a child that a KEEP order carries, apart from its UID in the member."""
_UNHURRIED_SECONDS = 0.25


class ClusterAssignments:
    def __init__(self) -> None:
        self.orders: dict[AttemptId, Order] = {}
        self.references: Counter[Ref] = Counter()
        self.outbox: Outbox | None = None

    def set(self, id_: AttemptId, order: Order | None) -> None:
        if (old := self.orders.get(id_)) == order:
            return
        if old:
            del self.orders[id_]
            for ref in old.references:
                self.references[ref] -= 1
                if not self.references[ref]:
                    del self.references[ref]
        if order:
            self.orders[id_] = order
            self.references.update(order.references)
        if not self.outbox:
            return
        if not (old and order and _only_keeps(old, order)):
            self.outbox.mark(id_)
        elif old.intent is not order.intent or old.about.member_uid != order.about.member_uid:
            self.outbox.mark(id_, urgent=False)


def _only_keeps(old: Order, new: Order) -> bool:
    """Whether `new` only tells the member to keep what `old` told it to create or keep."""
    before, after = old.about, new.about
    return (
        new.intent is Intent.KEEP
        and old.intent in (Intent.CREATE, Intent.KEEP)
        and isinstance(before, Child)
        and isinstance(after, Child)
        and _ORDER_FIELDS(before) == _ORDER_FIELDS(after)
        and old.services == new.services
        and (old.peers, old.wants_addresses) == (new.peers, new.wants_addresses)
    )


class Outbox:
    """One stream's unsent changes. It holds keys, so it is bounded however slow the agent is."""

    def __init__(
        self,
        cluster: str,
        assignments: ClusterAssignments,
        catalog: Catalog,
        clock: Clock,
        trace_of: Callable[[str], str] = lambda _: "",
        selectors: DeviceSelectors | None = None,
    ) -> None:
        self._selectors, self._sent_selectors = selectors or DeviceSelectors(), list[str]()
        self._trace_of = trace_of
        self._cluster, self._assignments, self._catalog = cluster, assignments, catalog
        self._full = True
        self._dirty: dict[AttemptId, None] = dict.fromkeys(assignments.orders)
        self._sent: set[AttemptId] = set()
        self._sent_dependencies: dict[Ref, Json] = {}
        self._catalog_changed = False
        self.wake = Wake(clock)
        self.wake.set()

    def mark(self, id_: AttemptId, *, urgent: bool = True) -> None:
        if id_ in self._assignments.orders or id_ in self._sent:
            self._dirty[id_] = None
            if urgent:
                self.wake.set()
            else:
                self.wake.set_within(_UNHURRIED_SECONDS)
        else:
            self._dirty.pop(id_, None)

    def mark_catalog(self) -> None:
        self._catalog_changed = True
        self.wake.set()

    def drain(self) -> Iterator[gateway_pb2.Orders]:
        """Returns the parts of one update. Each is encoded only when it is read."""
        assignments, catalog, sent = self._assignments, self._catalog, self._sent_dependencies
        wanted = {
            ref: catalog.dependencies[ref] for ref in catalog.travelling(assignments.references)
        }
        if self._catalog_changed and wanted.keys() != sent.keys():
            self._dirty |= {
                id_: None for id_, order in assignments.orders.items() if order.references
            }
        changed = {id_: assignments.orders.get(id_) for id_ in self._dirty}
        fresh = {ref: obj for ref, obj in wanted.items() if sent.get(ref) is not obj}
        first = gateway_pb2.Orders(
            full=self._full,
            ends_on_restore=self._full,
            withdrawn=[
                agent_messages.attempt_message(id_) for id_, order in changed.items() if not order
            ],
            withdrawn_dependencies=map(agent_messages.dependency_ref, sent.keys() - wanted.keys()),
        )
        if self._sent_selectors != (expressions := self._selectors.expressions):
            first.device_selectors.CopyFrom(gateway_pb2.DeviceSelectors(expressions=expressions))
            self._sent_selectors = expressions
        self._sent |= changed.keys()
        self._sent -= {id_ for id_, order in changed.items() if not order}
        self._full, self._catalog_changed = False, False
        self._dirty, self._sent_dependencies = {}, wanted
        if not (first.ByteSize() or changed or fresh):
            return iter(())
        snapshot = catalog.holding(wanted)
        return self._parts(first, [order for order in changed.values() if order], fresh, snapshot)

    def _parts(
        self, part: gateway_pb2.Orders, changed: list[Order], fresh: dict[Ref, Json], held: Catalog
    ) -> Iterator[gateway_pb2.Orders]:
        size = 0
        items: list[Ref | Order] = [*fresh, *changed]
        for item in items:
            if size > PART_BYTES:
                part.more = True
                yield part
                part, size = gateway_pb2.Orders(full=part.full), 0
            if isinstance(item, Order):
                part.assignments.append(
                    agent_messages.assignment(item, held, self._trace_of(item.id.uid))
                )
                size += part.assignments[-1].ByteSize()
            else:
                part.dependencies.append(
                    agent_messages.dependency(item, fresh[item], self._cluster)
                )
                size += part.dependencies[-1].ByteSize()
        yield part


class AssignmentCache:
    """Only what etcd holds is ever sent, so no member acts on a decision that could be lost."""

    def __init__(self, listers: Listers, clock: Clock) -> None:
        self._clock = clock
        self._listers = listers
        self.clusters: defaultdict[str, ClusterAssignments] = defaultdict(ClusterAssignments)
        self._by_workload: dict[str, set[tuple[str, AttemptId]]] = {}
        self._selectors = DeviceSelectors()
        listers.listen(self._on_delta)

    def _on_delta(self, delta: Delta) -> None:
        services = self._listers.catalog.services
        for uid in dict.fromkeys((*delta.placements, *self._selected_by_changed_services(delta))):
            placement = self._listers.placements.get(uid)
            own = orders(placement) if placement else ()
            current = {(o.cluster, o.id): o.with_services(services) for o in own}
            for cluster, id_ in self._by_workload.pop(uid, set()) - current.keys():
                self.clusters[cluster].set(id_, None)
            for (cluster, id_), order in current.items():
                self.clusters[cluster].set(id_, order)
            if current:
                self._by_workload[uid] = set(current)
        self._selectors.follow(delta)
        changed = (stored for pair in delta.objects for stored in pair if stored)
        if any(not stored.workload and stored.kind is not CLUSTER for stored in changed):
            for assignments in self.clusters.values():
                if assignments.outbox:
                    assignments.outbox.mark_catalog()

    def _selected_by_changed_services(self, delta: Delta) -> Iterator[str]:
        """Yields the UIDs of the workloads that such a Service selected, or selects now."""
        for version in zip(*delta.objects, strict=True):
            if not (changed := [s for s in version if s and s.kind is SERVICE]):
                continue
            index, namespaces = (
                ServiceIndex(s.object for s in changed),
                {s.name[0] for s in changed},
            )
            for uid, placement in self._listers.placements.items():
                if placement.namespace in namespaces and not placement.outcome:
                    children = (
                        *placement.children.values(),
                        *(r.child for r in placement.refusals),
                    )
                    if any(index.selecting(child.template, child.name) for child in children):
                        yield uid

    def open(self, cluster: str) -> Outbox:
        assignments = self.clusters[cluster]
        assignments.outbox = outbox = Outbox(
            cluster,
            assignments,
            self._listers.catalog,
            self._clock,
            self._trace_of,
            self._selectors,
        )
        return outbox

    def _trace_of(self, uid: str) -> str:
        stored = self._listers.workloads.get(uid)
        return stored.trace if stored else ""
