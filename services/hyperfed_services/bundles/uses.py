"""Tracks which bundles are named by a stored object, or by a child that was made from one."""

from collections import Counter

from hyperfed_services.bundles.records import BundleId
from hyperfed_services.store.indexer import Delta
from hyperfed_services.store.listers import Listers


class BundleUses:
    def __init__(self, listers: Listers) -> None:
        self._listers = listers
        self._counts = Counter[BundleId]()
        self._of_children: dict[str, set[BundleId]] = {}
        """By workload. After an edit, a running child still has the bundle from before."""
        listers.listen(self._on_delta)

    def __contains__(self, id_: BundleId) -> bool:
        return id_ in self._counts

    def _on_delta(self, delta: Delta) -> None:
        for old, new in delta.objects:
            if new and (id_ := BundleId.named_by(new.object)):
                self._counts[id_] += 1
            if old and (id_ := BundleId.named_by(old.object)):
                self._release(id_)
        for uid in delta.placements if self._listers.bundles or self._of_children else ():
            for id_ in self._of_children.pop(uid, ()):
                self._release(id_)
            placement = self._listers.placements.get(uid)
            templates = placement.templates() if placement else ()
            if named := {BundleId(t.namespace, t.workdir) for t in templates if t.workdir}:
                self._of_children[uid] = named
                self._counts.update(named)

    def _release(self, id_: BundleId) -> None:
        self._counts[id_] -= 1
        if not self._counts[id_]:
            del self._counts[id_]
