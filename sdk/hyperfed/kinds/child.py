"""What the hub asks of a child's manifest, whatever its kind."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from hyperfed.jsontypes import Json
from hyperfed.kinds.podsets import PodSet, Ref


class PodSetMinimum(NamedTuple):
    """The pods that one pod set owes its gang."""

    name: str
    pods: int
    minimum: int
    deferred: bool = False
    """Its pods are created only after others have started or ended."""
    winds_down: bool = False
    """Once it has started, fewer pods may just mean that less work is left."""
    autoscaled: bool = False
    """The member may shrink it to its minimum."""
    unmarked: bool = False
    """Its pods have no metadata of their own in the manifest, so reports may miss them."""
    grows: bool = False
    """An autoscaler in the member may add pods to it."""
    final: tuple[str, ...] = ()
    """The states, as reports name them, in which one of its pods has ended for good."""


class Quorum(NamedTuple):
    pod_sets: tuple[PodSetMinimum, ...]
    minimum: int
    """Of all pods together."""

    @property
    def per_pod_set(self) -> bool:
        """Below the sum of its parts' minimums only the job's own counts, as in Volcano."""
        return self.minimum >= sum(pod_set.minimum for pod_set in self.pod_sets)


class ChildJob(Protocol):
    @property
    def queue(self) -> str: ...

    @property
    def priority_class(self) -> str: ...

    @property
    def divisible(self) -> bool:
        """Whether a policy may divide its pods among clusters."""

    @property
    def editable(self) -> str:
        """What can change while it runs, in words."""

    def pod_specs(self) -> list[Json]:
        """Parts of the manifest itself, each once."""

    def pod_sets(self, name: str) -> tuple[PodSet, ...]: ...

    def gang_sizes(self) -> list[int]:
        """For each pod set, the pods that must start together."""

    def quorum(self) -> Quorum: ...

    def successors(self) -> tuple[int, ...]:
        """For each pod set, the pods that start only as others succeed.

        Empty if a pod that has ended, even by failing, needs no room kept for another.
        """

    def references(self) -> Iterator[Ref]: ...

    def unmodelled(self) -> Iterator[str]: ...

    def fixed_part(self) -> Json:
        """What can't change while it runs."""

    def updated(self, wanted: Json) -> Json:
        """The manifest that it becomes by an in-place edit towards the manifest `wanted`."""

    def mutable_values(self) -> Iterator[tuple[str, object]]:
        """What such an edit may change besides metadata, as JSON pointers and values."""

    def launched(
        self, name: str, owner: str, hosts: Sequence[Sequence[str]], variables: Mapping[str, str]
    ) -> Json:
        """The manifest of one attempt. `hosts` has the reserved nodes of each pod set."""
