"""Replaces pods' DNS names with their addresses, since a local process has no cluster DNS."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from hyperfed.jsontypes import Json
from hyperfed.manifests.objects import pod_addresses
from hyperfed_sandbox.standin.node.kubelet import pod_address
from hyperfed_sandbox.standin.objects import deleting


class Zone(NamedTuple):
    pattern: str
    """The cluster's `podAddress`."""
    find: Callable[[str, str], Json | None]
    """A pod by its namespace and name."""


class PodNames:
    def __init__(self) -> None:
        self.zones: dict[str, Zone] = {}

    def resolve(self, text: str, namespace: str) -> tuple[str, set[str]]:
        """The text with addresses for names, and the names that no pod has yet."""
        seen: set[str] = set()
        addresses: dict[str, str] = {}
        for cluster, zone in self.zones.items():
            for found in _expression(zone.pattern, cluster).finditer(text):
                seen.add(found[0])
                parts: Mapping[str, str] = found.groupdict()
                pod = zone.find(parts.get("namespace", namespace), parts["pod"])
                if pod and not deleting(pod):
                    addresses[found[0]] = pod_address(pod)
        for name in sorted(addresses, key=len, reverse=True):
            text = text.replace(name, addresses[name])
        return text, seen - addresses.keys()


def _expression(pattern: str, cluster: str) -> re.Pattern[str]:
    source = (pattern or pod_addresses.DEFAULT).replace(".", r"\.").replace("{cluster}", cluster)
    for part in ("pod", "service", "namespace"):
        source = source.replace(f"{{{part}}}", f"(?P<{part}>[a-z0-9-]+)", 1)
        source = source.replace(f"{{{part}}}", f"(?P={part})")
    return re.compile(rf"(?<![\w.-]){source}(?![\w-])")
