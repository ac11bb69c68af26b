"""Keeps placed children with their target and their volume claims, and says what that costs."""

from collections.abc import Iterator

from hyperfed_hub.lifecycle.context import WorkloadContext
from hyperfed_hub.lifecycle.shared_claims import has_had_pods
from hyperfed_hub.model.records import Child
from hyperfed_hub.placement.request import spreads
from hyperfed_hub.policy.ties import claims_in


class Following(WorkloadContext):
    def follow(self) -> None:
        """A child in a silent cluster is left to `on-cluster-loss`, since it may still run."""
        for child in self.placed():
            if (why := next(self._reasons(child), "")) and self.heard_from(child):
                self.txn.withdraw([child], "Followed", f"leaves {child.cluster}, since {why}")

    def warn_if_kept_whole(self) -> None:
        """A job that asks for several clusters is told that the hub's claim keeps it in one."""
        for child in self.placed()[:1] if self.catalog.ties.homes else ():
            group = self.workload.groups[child.group]
            held = [ref for ref in claims_in(child.template) if ref in self.catalog.dependencies]
            if held and (group.auto or (group.plain and spreads(self.policy(child), group))):
                why = f"it uses the {held[0].kind} {held[0].name}"
                self.warn_once("Adapted", f"is neither split nor copied, since {why}")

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
