"""Names a resource, or one flavor of it, such as the H100s among `nvidia.com/gpu`."""

from collections import Counter

_SEPARATOR = ":"
"""Kubernetes allows no colon in a resource's name."""


class ResourceKey(str):
    """A resource's name, followed by `:FLAVOR` if it has a flavor.

    It is a string, so without a flavor it is stored, shown and looked up as the plain name. Tables
    of amounts therefore need no conversion, and keep Python's fast path for string keys.
    """

    __slots__ = ()

    @property
    def name(self) -> str:
        return self.partition(_SEPARATOR)[0]

    @property
    def flavor(self) -> str:
        return self.partition(_SEPARATOR)[2]


def add_flavors_to_totals(amounts: Counter[str]) -> None:
    """Counts each flavor towards its resource too, so that a limit on the resource covers all."""
    for key in [ResourceKey(key) for key in amounts if _SEPARATOR in key]:
        if key.flavor:
            amounts[key.name] += amounts[key]
