"""Presents the policies that are derived from HyperJobs as if they were stored objects.

There is one for every child in the fleet, so each is built only when it is read.
"""

from collections.abc import Iterator, Mapping

from hyperfed.jsontypes import Json
from hyperfed.registry import HYPERJOB
from hyperfed_hub.policy.derived import policy_named, policy_names
from hyperfed_services.store.format import Name
from hyperfed_services.store.listers import Listers


class DerivedPolicies(Mapping[Name, Json]):
    """A live view of one namespace, or of all if it is empty."""

    def __init__(self, listers: Listers, namespace: str) -> None:
        self._listers, self._namespace = listers, namespace

    def __getitem__(self, key: Name) -> Json:
        (namespace, name), listers = key, self._listers
        # A child is named HYPERJOB-GROUP-INDEX, and the first two may have hyphens of their own.
        for owner in (name[:end] for end, letter in enumerate(name[:253]) if letter == "-"):
            stored = listers.objects[HYPERJOB].get((namespace, owner))
            if stored and stored.workload:
                placement = listers.placements.get(stored.uid)
                if policy := policy_named(name, stored.workload, placement):
                    return policy
        raise KeyError(key)

    def __iter__(self) -> Iterator[Name]:
        for (namespace, _), stored in self._listers.objects[HYPERJOB].items():
            listed = not (stored.array or stored.array_task) and self._namespace in ("", namespace)
            if stored.workload and listed:
                names = policy_names(stored.workload, self._listers.placements.get(stored.uid))
                yield from ((namespace, name) for name in names)

    def __len__(self) -> int:
        return sum(1 for _ in self)
