"""Reads the spec of a Cluster object: its labels, taints, cordon and autoscaling pools."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from hyperfed.jsontypes import Json
from hyperfed.pods import Taint, amounts
from hyperfed.quantity import UNIT, is_extended
from hyperfed_hub.model.reports import Node

_DEFAULT_POD_SLOTS = 110
_MOST_PROMISED = 20_000
"""The most future nodes modelled for a pool. Each costs memory, and `maxNodes` may be huge."""


def _taints(items: Iterable[Json]) -> tuple[Taint, ...]:
    return tuple(Taint(t["key"], t.get("value", ""), t.get("effect", "NoSchedule")) for t in items)


@dataclass(frozen=True, slots=True)
class Pool:
    """Nodes like `sample`, of which an autoscaler keeps up to `most`."""

    most: int
    sample: Node

    def includes(self, node: Node) -> bool:
        # A new node's accelerators show up late, so labels decide where the pool has any.
        if self.sample.labels:
            return self.sample.labels.items() <= node.labels.items()
        accelerators = [name for name in self.sample.allocatable if is_extended(name)]
        return all(node.allocatable.get(name) for name in accelerators)


@dataclass(frozen=True, slots=True)
class ClusterSpec:
    name: str
    labels: Mapping[str, str] = field(default_factory=dict)
    fields: Mapping[str, str] = field(default_factory=dict)
    """The region, zone and provider, where they are set."""
    taints: tuple[Taint, ...] = ()
    cordoned: bool = False
    draining: bool = False
    evicted: bool = False
    pools: tuple[Pool, ...] = ()
    network: str = ""
    pod_address: str = ""
    unconfirmed: bool = False
    """The store was restored or lost, so the cluster may be one that was removed."""

    @classmethod
    def of(cls, obj: Json) -> "ClusterSpec":
        spec = obj.get("spec", {})
        return cls(
            name=obj["metadata"]["name"],
            labels=obj["metadata"].get("labels", {}),
            fields={key: spec[key] for key in ("region", "zone", "provider") if spec.get(key)},
            taints=_taints(spec.get("taints", ())),
            cordoned=any(map(spec.get, ("unschedulable", "draining", "evicted", "unconfirmed"))),
            draining=bool(spec.get("draining")),
            evicted=bool(spec.get("evicted")),
            pools=tuple(map(_pool, spec.get("autoscaling", ()))),
            network=spec.get("network", ""),
            pod_address=spec.get("podAddress", ""),
            unconfirmed=bool(spec.get("unconfirmed")),
        )

    def promised_nodes(self, existing: Iterable[Node]) -> list[Node]:
        """The nodes that its autoscaler could still add."""
        nodes = list(existing)
        return [
            pool.sample
            for pool in self.pools
            for _ in range(min(pool.most - sum(map(pool.includes, nodes)), _MOST_PROMISED))
        ]


def _pool(item: Json) -> Pool:
    allocatable = {"pods": _DEFAULT_POD_SLOTS * UNIT} | amounts(item["resources"])
    sample = Node("", allocatable, item.get("labels", {}), _taints(item.get("taints", ())))
    return Pool(item["maxNodes"], sample)
