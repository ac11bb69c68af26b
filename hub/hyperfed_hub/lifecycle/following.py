"""Withdraws the children whose target or volume claim has gone to another cluster."""

from collections.abc import Iterator

from hyperfed_hub.lifecycle.context import WorkloadContext
from hyperfed_hub.lifecycle.shared_claims import has_had_pods
from hyperfed_hub.model.records import Child
from hyperfed_hub.policy.ties import claims_in


class Following(WorkloadContext):
    def follow(self) -> None:
        """A child in a silent cluster is left to `on-cluster-loss`, since it may still run."""
        for child in self.placed():
            if (why := next(self._reasons(child), "")) and self.heard_from(child):
                self.txn.withdraw([child], "Followed", f"leaves {child.cluster}, since {why}")

    def _reasons(self, child: Child) -> Iterator[str]:
        ties = self.catalog.ties
        pin = ties.target_pin(self.workload)
        if pin and pin.clusters and child.cluster not in pin.clusters:
            yield pin.message
        for ref in claims_in(child.template) if ties.homes else ():
            home = ties.homes.get(ref) if ref in self.catalog.dependencies else None
            if (
                home
                and home.cluster != child.cluster
                and not has_had_pods(child, self.report(child))
            ):
                yield f"its {ref.kind} {ref.name} is in {home.cluster}"
