"""Parses and formats Kubernetes quantities, as exact integers in thousandths of a unit."""

import math
import re
from collections.abc import Iterable
from fractions import Fraction
from functools import lru_cache

UNIT = 1000
MAX_AMOUNT = 2**63 - 1

_BINARY = {f"{prefix}i": 1024 ** (power + 1) for power, prefix in enumerate("KMGTPE")}
_DECIMAL = {"n": -9, "u": -6, "m": -3, "": 0, "k": 3, "M": 6, "G": 9, "T": 12, "P": 15, "E": 18}
_QUANTITY = re.compile(
    r"([+-]?(?:\d{1,40}(?:\.\d{0,40})?|\.\d{1,40}))(?:[eE]([+-]?\d{1,2})|([KMGTPE]i|[numkMGTPE])?)",
    re.ASCII,
)
_NETWORK_DEVICE = re.compile(
    r"rdma|roce(?![a-z])|sriov|hostdev|host-device|netdev|network|infiniband|mellanox|mln?x|connectx"
    r"|bluefield|dpdk|macv|ipoib|smartnic|ethernet"
    r"|(?<![a-z])(v?nics?|net|ib|ibp|efa|eni|eth|hca|hfi|cxi|cx|rail|privateipv4address)(?![a-z])"
)
_KNOWN_ACCELERATOR = re.compile(
    r"/(.*gpu|mig-|ascend|gaudi|neuron|i915|xe$|(.*[^a-z])?(tpu|npu|xpu|mlu|dcu|gcu|ipu|ppu)s?\b)"
    r"|^nvidia\.com/(g[abhv]|tu|ad|[abhltv])\d+"
)
_SHARE = re.compile("mem|core")


@lru_cache(maxsize=4096)
def _parse(text: str) -> int:
    match = _QUANTITY.fullmatch(text)
    if not match:
        raise ValueError(f"{text[:50]!r} is not a quantity such as 8, 500m or 64Gi")
    number, exponent, suffix = match.groups("")
    scale = _BINARY.get(suffix) or Fraction(10) ** (int(exponent) if exponent else _DECIMAL[suffix])
    return min(math.ceil(Fraction(number) * scale * UNIT), MAX_AMOUNT)


def parse_quantity(value: str | int | float) -> int:
    """Return thousandths, rounded up as the scheduler does. Raises ValueError."""
    return _parse(str(value).strip())


def format_quantity(amount: int, resource: str = "") -> str:
    """Write thousandths as an exact quantity, with a binary suffix for resources in bytes."""
    whole, rest = divmod(amount, UNIT)
    if rest:
        return f"{amount}m"
    if whole and is_bytes(resource):
        for suffix, size in reversed(_BINARY.items()):
            if whole % size == 0:
                return f"{whole // size}{suffix}"
    return str(whole)


def is_bytes(resource: str) -> bool:
    return resource in ("memory", "ephemeral-storage", "storage") or resource.startswith(
        "hugepages-"
    )


def is_extended(resource: str) -> bool:
    """Whether a device plugin or an operator supplies it, as with every accelerator."""
    return "/" in resource and "kubernetes.io/" not in resource


@lru_cache(maxsize=1024)
def is_accelerator(resource: str) -> bool:
    """Whether it is an extended resource whose name isn't that of a network device."""
    return is_extended(resource) and not _NETWORK_DEVICE.search(resource.lower())


def accelerators_among(resources: Iterable[str]) -> list[str]:
    """Return the resources that count a job's accelerators.

    A cluster's owner may call a network device anything, so a name that we don't know counts
    only where there is none that we do. Shares of a device's memory or cores count no devices.
    """
    devices = [r for r in resources if is_accelerator(r) and not _SHARE.search(r.split("/")[-1])]
    return [r for r in devices if _KNOWN_ACCELERATOR.search(r.lower())] or devices
