"""Decides whether a cluster may have a bundle: only while it has a child that names it."""

from hyperfed_hub.assignments.manifests import Intent, Order
from hyperfed_hub.model.records import Child
from hyperfed_hub.model.reports import AttemptId
from hyperfed_services.bundles.records import BundleId
from hyperfed_services.gateway.assignments import ClusterAssignments


class BundleNeed:
    """It remembers the child that it found, so asking for each chunk costs little."""

    def __init__(self, assignments: ClusterAssignments, id_: BundleId) -> None:
        self._orders, self._id = assignments.orders, id_
        self._found: AttemptId | None = None

    def holds(self) -> bool:
        if not (self._found and self._needs(self._orders.get(self._found))):
            self._found = next((o.id for o in self._orders.values() if self._needs(o)), None)
        return self._found is not None

    def _needs(self, order: Order | None) -> bool:
        """A dry run gets no bundle, as it gets no Secret: the child may yet go elsewhere."""
        if not (order and isinstance(child := order.about, Child)):
            return False
        running = order.intent is not Intent.CHECK and not child.end
        return running and (order.namespace, child.template.workdir) == self._id
