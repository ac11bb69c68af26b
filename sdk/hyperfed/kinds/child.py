"""Defines what the hub needs to know about a child: the job that one member gets for a workload."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from hyperfed.jsontypes import Json
from hyperfed.kinds.podsets import PodSet, Ref


class PodSetMinimum(NamedTuple):
    """How many pods of one pod set must be up for its gang to count as healthy."""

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
    """The manifest has no place to label its pods, so the agent's reports may miss them."""
    grows: bool = False
    """An autoscaler in the member may add pods to it."""
    final: tuple[str, ...] = ()
    """The pod states, as agents report them, after which a pod isn't replaced."""


class Quorum(NamedTuple):
    """The pods that a child needs in order to run: of each pod set, and in total."""

    pod_sets: tuple[PodSetMinimum, ...]
    minimum: int

    @property
    def per_pod_set(self) -> bool:
        """Whether each pod set's minimum applies. As in Volcano, a lower total overrides them."""
        return self.minimum >= sum(pod_set.minimum for pod_set in self.pod_sets)


class ChildJob(ABC):
    """Reads and edits the manifest of a child. `KindAdapter.child` picks the subclass."""

    provisional = False
    """Whether its pods are only a guess, which each cluster replaces with its own."""

    @property
    @abstractmethod
    def queue(self) -> str: ...

    @property
    @abstractmethod
    def priority_class(self) -> str: ...

    @property
    @abstractmethod
    def divisible(self) -> bool:
        """Whether a policy may divide its pods among clusters."""

    @property
    @abstractmethod
    def editable(self) -> str:
        """The fields that can change while it runs, worded for an error message."""

    @abstractmethod
    def pod_specs(self) -> list[Json]:
        """Return each pod spec once. They are parts of the manifest, not copies."""

    @abstractmethod
    def pod_templates(self) -> Iterator[tuple[str, object, Json]]:
        """Yield the name, metadata and spec of each pod set whose spec is in the manifest."""

    @abstractmethod
    def pod_count(self) -> int:
        """Return the number of pods, without the cost of `pod_sets`."""

    @abstractmethod
    def pod_sets(self, name: str) -> tuple[PodSet, ...]:
        """Return the pods that placement must fit, for a job of this name."""

    @abstractmethod
    def pod_labels(self, name: str) -> list[dict[str, str]]:
        """Return the labels that all pods of each pod set have, the operator's included."""

    @abstractmethod
    def gang_sizes(self) -> list[int]:
        """Return, for each pod set, how many pods must start together."""

    @abstractmethod
    def quorum(self) -> Quorum: ...

    @abstractmethod
    def successors(self) -> tuple[int, ...]:
        """Return, for each pod set, how many pods start only as others succeed.

        It is empty if no capacity has to be kept for a pod that has ended, even by failing.
        """

    @abstractmethod
    def references(self) -> Iterator[Ref]:
        """Yield the objects that the job needs in its cluster."""

    @abstractmethod
    def unmodelled(self) -> Iterator[str]:
        """Yield the constraints that the hub ignores and leaves to the member's scheduler."""

    @abstractmethod
    def fixed_part(self) -> Json:
        """Return the part of the manifest that can't change while the job runs."""

    @abstractmethod
    def updated(self, wanted: Json) -> Json:
        """Return the manifest with as much of `wanted` as an in-place edit can apply."""

    @abstractmethod
    def mutable_values(self) -> Iterator[tuple[str, object]]:
        """Yield what such an edit may change besides metadata, as JSON pointers and values."""

    @abstractmethod
    def launched(
        self, name: str, owner: str, hosts: Sequence[Sequence[str]], variables: Mapping[str, str]
    ) -> Json:
        """Return the manifest of one attempt. `hosts` has the reserved nodes of each pod set."""

    def gated(self, manifest: Json) -> Json:
        """Add the hub's scheduling gate to the pod sets that can grow, in a `launched` manifest."""
        return manifest
