"""Tracks strays: jobs in member clusters that a hub created, but whose workload this hub lacks.

After a restore, a workload that is applied again mustn't start beside its own earlier children.
"""

import copy

from hyperfed.kinds.podsets import Ref
from hyperfed.kinds.workload import Workload
from hyperfed_hub.model.reports import AttemptId
from hyperfed_hub.policy.index import Buckets


def stems_of(ref: Ref) -> set[str]:
    """What its group's prefix may be: the whole name for a plain job, or that less an index."""
    return {ref.name, ref.name.rpartition("-")[0]}


class Strays:
    def __init__(self) -> None:
        self._refs: dict[tuple[str, AttemptId], Ref] = {}
        self._by_stem = Buckets[tuple[str, AttemptId], Ref]()

    def __copy__(self) -> "Strays":
        other = Strays()
        other._refs, other._by_stem = dict(self._refs), copy.copy(self._by_stem)
        return other

    def set(self, cluster: str, id_: AttemptId, new: Ref | None) -> list[Ref]:
        """Record or forget one. If that changes anything, returns its old and new objects."""
        key = cluster, id_
        if (old := self._refs.get(key)) == new:
            return []
        if old:
            del self._refs[key]
            for stem in stems_of(old):
                self._by_stem.discard((old.namespace, stem), key)
        if new:
            self._refs[key] = new
            for stem in stems_of(new):
                self._by_stem.add((new.namespace, stem), key, new)
        return [ref for ref in (old, new) if ref]

    def named_like(self, workload: Workload) -> tuple[str, Ref] | None:
        """A stray with the name of one of the workload's children, and its cluster."""
        for group in workload.groups.values() if self._refs else ():
            for (cluster, _), ref in self._by_stem[workload.namespace, group.prefix].items():
                stem, _, index = ref.name.rpartition("-")
                prefix = ref.name if group.plain else index.isdigit() and stem
                if (group.template.kind.name, group.prefix) == (ref.kind, prefix):
                    return cluster, ref
        return None
