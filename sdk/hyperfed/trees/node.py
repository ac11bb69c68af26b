"""Defines the node of a workload's tree, and its JSON form."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from hyperfed.jsontypes import Json
from hyperfed.kinds.parts import Scale
from hyperfed.pods import amounts
from hyperfed.quantity import format_quantity


@dataclass(frozen=True, slots=True)
class Totals:
    """Pods, and their requests in thousandths. A `max` of None has no bound."""

    pods: Scale = field(default=Scale(0, 0, 0))
    min: Mapping[str, int] = field(default_factory=dict)
    max: Mapping[str, int] | None = field(default_factory=dict)
    unknown: bool = False
    """Some pods' requests can't be read. `min` then counts the others, and there is no `max`."""

    @classmethod
    def of(cls, pods: Scale, each: Mapping[str, int] | None) -> "Totals":
        if pods.maximum == 0:
            return cls(pods)
        if each is None:
            return cls(pods, {}, None, unknown=True)
        least = {name: amount * pods.minimum for name, amount in each.items()}
        if pods.maximum is None:
            return cls(pods, least, None)
        return cls(pods, least, {name: amount * pods.maximum for name, amount in each.items()})

    @classmethod
    def sum(cls, items: Iterable["Totals"]) -> "Totals":
        total = cls()
        for item in items:
            a, b = total.pods, item.pods
            most = None if a.maximum is None or b.maximum is None else a.maximum + b.maximum
            total = cls(
                Scale(a.now + b.now, a.minimum + b.minimum, most),
                _added(total.min, item.min),
                None if total.max is None or item.max is None else _added(total.max, item.max),
                total.unknown or item.unknown,
            )
        return total


def _added(first: Mapping[str, int], second: Mapping[str, int]) -> dict[str, int]:
    total = Counter(first)
    total.update(second)
    return dict(total)


@dataclass(frozen=True, slots=True)
class Pod:
    name: str
    phase: str = ""
    ready: bool = False
    node: str = ""
    cluster: str = ""
    ip: str = ""
    reason: str = ""
    """Why it waits, does no work or has failed, such as Unschedulable."""


@dataclass(slots=True)
class Node:
    """One component of a workload. `totals` covers its own pods and all those below it."""

    name: str
    kind: str = ""
    totals: Totals = field(default_factory=Totals)
    children: list["Node"] = field(default_factory=list)
    namespace: str = ""
    part: str = ""
    """The name of its own pods' `Part`. In a HyperJob that is the task's name."""
    scale: Scale | None = None
    """How many copies there are of a component that is more than a pod."""
    status: tuple[str, ...] = ()
    """In Karta's words, such as Initializing, Running or Completed."""

    # Only a live tree has these.
    cluster: str = ""
    ready: int | None = None
    pod_list: list[Pod] | None = None
    note: str = ""
    """What a reader must know, such as why a count is missing."""

    # Only a flow's steps have these.
    after: str = ""
    duration_seconds: float | None = None
    retries: int | None = None

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def to_json(self) -> Json:
        totals = self.totals
        resources: Json = {
            "min": None if totals.unknown and not totals.min else _quantities(totals.min),
            "max": None if totals.max is None else _quantities(totals.max),
        }
        optional = {
            "namespace": self.namespace,
            "part": self.part,
            "scale": self.scale and _range(self.scale) | {"replicas": self.scale.now},
            "status": list(self.status),
            "cluster": self.cluster,
            "note": self.note,
            "after": self.after,
        }
        data: Json = {
            "name": self.name,
            "kind": self.kind,
            "pods": _range(totals.pods),
            "desired": totals.pods.now,
            "resources": resources | ({"unknown": True} if totals.unknown else {}),
            **{key: value for key, value in optional.items() if value},
        }
        live = {
            "ready": self.ready,
            "durationSeconds": self.duration_seconds,
            "retries": self.retries,
        }
        data |= {key: value for key, value in live.items() if value is not None}
        if self.pod_list is not None:
            data["podList"] = [{k: getattr(p, k) for k in Pod.__slots__} for p in self.pod_list]
        return data | {"children": [child.to_json() for child in self.children]}

    @classmethod
    def from_json(cls, data: Json) -> "Node":
        pods, resources, scale = data["pods"], data["resources"], data.get("scale")
        totals = Totals(
            Scale(data["desired"], pods["min"], pods["max"]),
            amounts(resources["min"]),
            None if resources["max"] is None else amounts(resources["max"]),
            resources.get("unknown", False),
        )
        return cls(
            name=data["name"],
            kind=data["kind"],
            totals=totals,
            children=[cls.from_json(child) for child in data["children"]],
            namespace=data.get("namespace", ""),
            part=data.get("part", ""),
            scale=Scale(scale["replicas"], scale["min"], scale["max"]) if scale else None,
            status=tuple(data.get("status", ())),
            cluster=data.get("cluster", ""),
            ready=data.get("ready"),
            pod_list=[Pod(**pod) for pod in data["podList"]] if "podList" in data else None,
            note=data.get("note", ""),
            after=data.get("after", ""),
            duration_seconds=data.get("durationSeconds"),
            retries=data.get("retries"),
        )


def _range(scale: Scale) -> Json:
    return {"min": scale.minimum, "max": scale.maximum}


def _quantities(thousandths: Mapping[str, int]) -> dict[str, str]:
    return {name: format_quantity(amount, name) for name, amount in sorted(thousandths.items())}
