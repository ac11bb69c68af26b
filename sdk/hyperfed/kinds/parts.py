"""Defines parts and components, which describe the pods of a workload of any kind."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from hyperfed.jsontypes import Json
from hyperfed.topology.constraints import NO_INDEX, PodIndex

Path = tuple[str | int, ...]


def value_at(value: Any, path: Path) -> Any:
    """Return the value at `path`, or None if there is none."""
    for step in path:
        if isinstance(value, dict):
            value = value.get(step)
        elif isinstance(value, list) and isinstance(step, int) and -len(value) <= step < len(value):
            value = value[step]
        else:
            return None
    return value


class Scale(NamedTuple):
    """A count now, and the range in which it may move. Without a `maximum` it has no bound."""

    now: int
    minimum: int
    maximum: int | None

    @classmethod
    def of(
        cls, replicas: int | None, minimum: int | None = None, maximum: int | None = None
    ) -> "Scale":
        """Build a scale from a manifest's fields, any of which may be unset."""
        now = replicas if replicas is not None else 1 if minimum is None else minimum
        if maximum is None and (replicas is not None or minimum is None):
            maximum = max(now, minimum or 0)
        least = now if minimum is None else minimum
        return cls(now, least if maximum is None else min(least, maximum), maximum)

    def times(self, other: "Scale") -> "Scale":
        if self.maximum is None or other.maximum is None:
            most = 0 if 0 in (self.maximum, other.maximum) else None
        else:
            most = self.maximum * other.maximum
        return Scale(self.now * other.now, self.minimum * other.minimum, most)


class Part(NamedTuple):
    """A set of identical pods, such as a job's workers. Its name is unique in the job."""

    name: str
    pods: int
    minimum: int
    template: Json
    """The pods' `metadata` and `spec`. Only read it: it may include what an operator adds."""
    spec_at: Path | None
    metadata_at: Path | None
    """Where the object has, or would take, the pods' `labels` and `annotations`."""
    maximum: int | None = None
    readable: bool = True
    """If false, the pods' requests are unknown, and `template` has no containers."""
    pod_index: PodIndex = NO_INDEX
    """How the labels from its operator number its pods, if each number stays with one pod."""
    replica_size: int = 0
    """Its pods in each replica of the job, if Kueue places each replica on its own."""


class Component(NamedTuple):
    """A node in a workload's tree. A part's counts are totals already, so `scale` is only shown."""

    name: str
    kind: str = ""
    part: Part | None = None
    children: tuple["Component", ...] = ()
    scale: Scale | None = None

    def parts(self) -> Iterator[Part]:
        if self.part:
            yield self.part
        for child in self.children:
            yield from child.parts()


def pod_template(metadata: object, spec: object) -> Json:
    given = metadata if isinstance(metadata, dict) else {}
    return {
        "metadata": {key: given[key] for key in ("labels", "annotations") if given.get(key)},
        "spec": spec if isinstance(spec, dict) else {"containers": []},
    }


def part_at(obj: Json, name: str, scale: Scale, spec_at: Path, metadata_at: Path | None) -> Part:
    spec = value_at(obj, spec_at)
    template = pod_template(None if metadata_at is None else value_at(obj, metadata_at), spec)
    if not isinstance(spec, dict):
        return Part(name, scale.now, scale.minimum, template, None, None, scale.maximum, False)
    return Part(name, scale.now, scale.minimum, template, spec_at, metadata_at, scale.maximum)
