"""Works out the cluster's network tiers from its sources, and labels nodes with their HyperNodes.

The numbered tiers come from the first source that there is: the labels that the agent was given,
the HyperNodes, or the first of Kueue's Topologies by name.
"""

from collections.abc import Callable, Iterable, Sequence

from hyperfed.errors import ConfigError
from hyperfed.jsontypes import Json
from hyperfed.manifests.validation.names import label_key
from hyperfed.pods import HOSTNAME
from hyperfed.shortening import shortened
from hyperfed.topology.tiers import MOST_TIERS, Tier, label_tiers
from hyperfed.v1 import member_pb2 as pb
from hyperfed_agent.core.cluster.hypernodes import HyperNode, HyperNodeTree

Levels = tuple[str, tuple[str, ...]]
"""The name of one of Kueue's Topologies, and its labels with the tightest first."""


def check_labels(labels: Sequence[str]) -> None:
    for label in labels:
        if fault := label_key(label):
            raise ConfigError(f"a topology label must be the key of a node label: {fault}")
    if HOSTNAME in labels[1:]:
        raise ConfigError(f"{HOSTNAME} can be only the first topology label, the tightest")
    if len(set(labels)) < len(labels) or len(labels) > MOST_TIERS:
        raise ConfigError(f"give at most {MOST_TIERS} topology labels, and each only once")


def read_levels(obj: Json) -> Levels:
    name = obj["metadata"]["name"]
    try:
        labels = [str(level["nodeLabel"]) for level in obj["spec"]["levels"]]
    except (KeyError, TypeError):
        labels = []
    # A single node is no tier, and a job can always ask for one by its label.
    return name, tuple(label for label in reversed(labels) if label != HOSTNAME)[:MOST_TIERS]


class ClusterTopology:
    """Passes nodes on to `on_node`, with the labels that stand for their HyperNodes."""

    def __init__(
        self, labels: Sequence[str], on_node: Callable[[pb.Node | None, pb.Node | None], None]
    ) -> None:
        self._configured, self._on_node = label_tiers(labels), on_node
        self._tree = HyperNodeTree(())
        self._nodes: dict[str, tuple[pb.Node, pb.Node]] = {}
        """Each as it was read, and as it was passed on."""
        self.message = self._message((), "")

    def node_changed(self, old: pb.Node | None, new: pb.Node | None) -> None:
        if not (node := new or old):
            return
        _, before = self._nodes.pop(node.name, (None, None))
        after = new and self._labelled(new)
        if new and after:
            self._nodes[new.name] = new, after
        if before != after:
            self._on_node(before, after)

    def _labelled(self, node: pb.Node) -> pb.Node:
        in_use = self._tree.tiers and not self._configured
        if not (added := in_use and self._tree.labels_of(node.name, node.labels)):
            return node
        labelled = pb.Node()
        labelled.CopyFrom(node)
        labelled.labels.update(added)
        return labelled

    def sources_changed(
        self, hypernodes: Iterable[HyperNode], topologies: Iterable[Levels], unread: str
    ) -> None:
        self._tree = HyperNodeTree(hypernodes)
        self.message = self._message(topologies, unread)
        for node, _ in list(self._nodes.values()):
            self.node_changed(node, node)

    def _message(self, topologies: Iterable[Levels], unread: str) -> pb.NetworkTopology:
        kueues = [labels for _, labels in sorted(topologies) if labels]
        tiers = self._configured or self._tree.tiers or label_tiers(next(iter(kueues), ()))
        others: dict[str, Tier] = {}
        for tier in (tier for labels in kueues for tier in label_tiers(labels, numbered=False)):
            if all(own.labels[0] != tier.labels[0] for own in tiers):
                others.setdefault(tier.labels[0], tier)
        return pb.NetworkTopology(
            tiers=[pb.NetworkTier(**tier._asdict()) for tier in (*tiers, *others.values())],
            broken=shortened(self._tree.broken),
            unread=shortened(unread),
        )
