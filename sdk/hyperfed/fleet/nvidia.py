"""Knows what NVIDIA's DRA drivers publish, so that a fleet file can leave it out."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from hyperfed.jsontypes import Json
from hyperfed.sharing.mig import PROFILE

DRIVER = "gpu.nvidia.com"
VERSIONS = frozenset({"cudaComputeCapability", "driverVersion", "cudaDriverVersion"})

CHANNEL_CLASS = "compute-domain-default-channel.nvidia.com"
_DOMAINS = "compute-domain.nvidia.com"
_CLASSES = {
    "gpu.nvidia.com": (DRIVER, "gpu"),
    "mig.nvidia.com": (DRIVER, "mig"),
    "vfio.gpu.nvidia.com": (DRIVER, "vfio"),
    CHANNEL_CLASS: (_DOMAINS, "channel"),
    "compute-domain-daemon.nvidia.com": (_DOMAINS, "daemon"),
}
_DEFAULT_PRODUCT = "NVIDIA H100 80GB HBM3"


class _Model(NamedTuple):
    architecture: str
    capability: str
    gigabytes: int


_MODELS = {
    "V100": _Model("Volta", "7.0.0", 16),
    "T4": _Model("Turing", "7.5.0", 16),
    "A100": _Model("Ampere", "8.0.0", 40),
    "A30": _Model("Ampere", "8.0.0", 24),
    "A10": _Model("Ampere", "8.6.0", 24),
    "L4": _Model("Ada Lovelace", "8.9.0", 24),
    "L40S": _Model("Ada Lovelace", "8.9.0", 48),
    "H100": _Model("Hopper", "9.0.0", 80),
    "H200": _Model("Hopper", "9.0.0", 141),
    "B200": _Model("Blackwell", "10.0.0", 180),
    "GB200": _Model("Blackwell", "10.0.0", 186),
}


def driver_of(device_class: str) -> str:
    """Most drivers name their class after themselves, so that is the default for other vendors."""
    return _CLASSES.get(device_class, (device_class,))[0]


def type_of(device_class: str, driver: str) -> str:
    known, kind = _CLASSES.get(device_class, (DRIVER, "gpu"))
    return kind if driver == known else ""


def defaults(driver: str, kind: str, given: Mapping[str, object]) -> tuple[Json, dict[str, str]]:
    """Return the attributes and the capacity that follow from a device's type and product."""
    attributes: Json = {"type": kind} if kind else {}
    if driver != DRIVER:
        return attributes, {}
    product = str(given.get("productName", _DEFAULT_PRODUCT))
    attributes["productName"] = product
    if kind == "vfio":
        return attributes, {}
    attributes |= {
        "brand": "Nvidia",
        "driverVersion": {"version": "580.65.6"},
        "cudaDriverVersion": {"version": "13.0.0"},
    }
    gigabytes = 0
    if model := next(filter(None, map(_MODELS.get, re.split("[ _-]", product.upper()))), None):
        attributes["architecture"] = model.architecture
        attributes["cudaComputeCapability"] = {"version": model.capability}
        gigabytes = model.gigabytes
    if kind == "mig" and (profile := PROFILE.fullmatch(str(given.get("profile")))):
        return attributes, {"memory": f"{profile[4]}Gi"}
    if named := re.search(r"\b(\d{1,4})GB\b", product):
        gigabytes = int(named[1])
    return attributes, {"memory": f"{gigabytes}Gi"} if gigabytes else {}
