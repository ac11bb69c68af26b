"""Defines and checks a fleet file's `devices`, which DRA drivers hand out."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from hyperfed.fleet import nvidia
from hyperfed.manifests.validation import names
from hyperfed.manifests.validation.fields import (
    Count,
    DnsSubdomain,
    Model,
    Positive,
    Quantity,
    Reference,
    obeys,
)
from hyperfed.manifests.validation.report import Report, at
from hyperfed.sharing.mig import mig_fraction

MAX_NODE_DEVICES = 1024
MAX_FLEET_DEVICES = 1_000_000

# The API server's limits.
_MAX_DRIVER = 63
_MAX_VALUE = 64
_MAX_ENTRIES = 32
_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,31}")
_NUMBER = "(0|[1-9][0-9]{0,17})"
_WORDS = r"[0-9A-Za-z-]+(\.[0-9A-Za-z-]+)*"
_VERSION = re.compile(rf"{_NUMBER}\.{_NUMBER}\.{_NUMBER}(-{_WORDS})?(\+{_WORDS})?")

Attribute = bool | int | str | dict[str, str]
"""A mapping is `{version: 1.2.3}`."""


def _qualified_name(name: str) -> str:
    domain, slash, identifier = name.rpartition("/")
    if slash and (len(domain) > _MAX_DRIVER or names.dns_subdomain(domain)):
        return f"the part before the slash must be a domain of up to {_MAX_DRIVER} characters"
    if not _IDENTIFIER.fullmatch(identifier):
        return "must be up to 32 letters, digits and underscores, and not begin with a digit"
    return ""


def _is_version(text: object) -> bool:
    return isinstance(text, str) and len(text) <= _MAX_VALUE and bool(_VERSION.fullmatch(text))


def _attribute(value: Any) -> Any:
    if isinstance(value, dict):
        if value.keys() != {"version"} or not _is_version(value["version"]):
            raise ValueError("a version has three numbers, as in {version: 1.2.3}")
    elif isinstance(value, str):
        if len(value.encode()) > _MAX_VALUE:
            raise ValueError(f"may have {_MAX_VALUE} bytes")
    elif not isinstance(value, int) or not -(2**63) <= value < 2**63:
        raise ValueError("must be a string, a whole number, a boolean or {version: 1.2.3}")
    return value


_Name = Annotated[str, obeys(_qualified_name)]


class DeviceGroup(Model):
    """Devices that are alike, on each node of a group. Other tenants hold the first `used`."""

    device_class: Annotated[DnsSubdomain, Field(alias="class")]
    driver: Reference = ""
    count: Annotated[Positive, Field(le=MAX_NODE_DEVICES)] = 1
    used: Count = 0
    attributes: dict[_Name, Annotated[Attribute, BeforeValidator(_attribute)]] = Field(
        default_factory=dict
    )
    capacity: dict[_Name, Quantity] = Field(default_factory=dict)

    @property
    def driver_name(self) -> str:
        return self.driver or nvidia.driver_of(self.device_class)

    @property
    def type(self) -> str:
        """The attribute by which the class tells its devices from the driver's others, or ""."""
        given = self.attributes.get("type")
        return str(given) if given else nvidia.type_of(self.device_class, self.driver_name)

    def published(self) -> tuple[dict[str, Attribute], dict[str, str]]:
        """Return the attributes and the capacity that all of these devices have."""
        attributes, capacity = nvidia.defaults(self.driver_name, self.type, self.attributes)
        versions = nvidia.VERSIONS if self.driver_name == nvidia.DRIVER else frozenset()
        for name, value in self.attributes.items():
            bare = name in versions and not isinstance(value, dict)
            attributes[name] = {"version": str(value)} if bare else value
        return attributes, capacity | {name: str(n) for name, n in self.capacity.items()}


def check_devices(by_path: Mapping[str, Sequence[DeviceGroup]], report: Report) -> None:
    """Check one cluster's devices, which are given by the path of each node group's list."""
    classes: dict[str, DeviceGroup] = {}
    drivers: dict[str, DeviceGroup] = {}
    for path, groups in by_path.items():
        if (total := sum(group.count for group in groups)) > MAX_NODE_DEVICES:
            report.error(path, f"{total:,} devices are over a node's limit of {MAX_NODE_DEVICES:,}")
        for index, group in enumerate(groups):
            here = f"{path}[{index}]"
            _check_group(group, here, report)
            first = classes.setdefault(group.device_class, group)
            if (first.driver_name, first.type) != (group.driver_name, group.type):
                report.error(
                    f"{here}.class",
                    f"{group.device_class} already stands for the driver {first.driver_name}"
                    + (f" and the type {first.type}" if first.type else " and no type"),
                    "give these devices another class",
                )
            elif bool(drivers.setdefault(group.driver_name, group).type) != bool(group.type):
                report.error(
                    f"{here}.attributes",
                    f"only some devices of the driver {group.driver_name} have a type",
                    "a class selects by type, and a selector fails on a device that lacks it",
                )


def _check_group(group: DeviceGroup, path: str, report: Report) -> None:
    def fault(attribute: str, message: str, hint: str = "") -> None:
        report.error(at(f"{path}.attributes", attribute), message, hint)

    if group.used > group.count:
        report.error(
            f"{path}.used",
            f"{group.used} is more than the {group.count} that a node has",
            "used counts for each node, not for the group",
        )
    if len(group.driver_name) > _MAX_DRIVER:
        report.error(f"{path}.driver", f"may have {_MAX_DRIVER} characters")
    attributes, capacity = group.published()
    # Two more are kept for uuid and parentUUID.
    if len(attributes) + len(capacity) > _MAX_ENTRIES - 2:
        report.error(path, f"may have {_MAX_ENTRIES - 2} attributes and capacities, with defaults")
    given = group.attributes.get("type", "gpu")
    if not isinstance(given, str) or names.dns_label(given):
        fault("type", "must be a word in lower case, such as gpu")
    if group.driver_name != nvidia.DRIVER:
        return
    if "uuid" in group.attributes:
        fault("uuid", "can't be set, since each device gets its own")
    for name in sorted(nvidia.VERSIONS & group.attributes.keys()):
        value = attributes[name]
        if not isinstance(value, dict) or not _is_version(value["version"]):
            fault(name, "must be a version with three numbers, such as 9.0.0")
    if group.type == "mig" and not mig_fraction(str(group.attributes.get("profile"))):
        fault("profile", "a MIG device needs a profile such as 1g.10gb")
