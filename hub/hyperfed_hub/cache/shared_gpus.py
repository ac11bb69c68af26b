"""Tracks which of a cluster's nodes hand out parts of GPUs, so that other clusters cost nothing."""

from hyperfed.sharing.units import shares_gpus
from hyperfed_hub.model.interning import HostLabels
from hyperfed_hub.model.reports import Report


class SharedGpus:
    __slots__ = ("assumes_hami", "nodes")

    def __init__(self) -> None:
        self.nodes: set[str] = set()
        self.assumes_hami = False
        """The cluster is from a fleet file that names HAMi nowhere, and so may just omit it."""

    def apply(self, report: Report) -> bool:
        """Returns whether nodes changed in a cluster that shares GPUs, or did until now."""
        if not (report.full or report.nodes):
            return False
        before, known = bool(self.nodes), dict[tuple[int, int], bool]()
        self.nodes = set() if report.full else self.nodes - report.nodes.keys()
        for node in filter(None, report.nodes.values()):
            labels = node.labels.others if type(node.labels) is HostLabels else node.labels
            if (key := (id(labels), id(node.allocatable))) not in known:
                known[key] = shares_gpus(labels, node.allocatable)
            if known[key]:
                self.nodes.add(node.name)
        return before or bool(self.nodes)
