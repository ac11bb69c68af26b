"""Records which clusters and queues have changed, so that caches recompute only those."""

from dataclasses import dataclass, field

EVERY = ""
"""Stands in for a cluster's name, to say that all clusters changed."""


class Changes:
    """Names in the order of their last change. A reader remembers `count` and asks `since` it.

    Each name is kept once, so the log doesn't grow with time.
    """

    __slots__ = ("_last", "count")

    def __init__(self) -> None:
        self.count = 0
        self._last: dict[str, int] = {}

    def note(self, name: str) -> None:
        self.count += 1
        self._last.pop(name, None)
        self._last[name] = self.count

    def since(self, count: int) -> list[str]:
        names = []
        for name, at in reversed(self._last.items()):
            if at <= count:
                break
            names.append(name)
        return names


@dataclass(eq=False)
class Changelog:
    capacities: Changes = field(default_factory=Changes)
    """Clusters whose free capacity may have changed."""
    nodes: Changes = field(default_factory=Changes)
    rules: Changes = field(default_factory=Changes)
    """Clusters that may take other work than before."""
    refunds: Changes = field(default_factory=Changes)
    """Queues that got quota back."""
    reporters: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For each workload, the clusters that report a child of it."""

    def reports(self, cluster: str, uid: str, *, any_child: bool) -> None:
        others = tuple(name for name in self.reporters.pop(uid, ()) if name != cluster)
        if any_child or others:
            self.reporters[uid] = (*others, cluster) if any_child else others
