"""Models and validates `devices`, the main field of a ResourceClaim and of its template."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from hyperfed.jsontypes import Json
from hyperfed.manifests.validation.fields import DnsLabel, DnsSubdomain, Model, Positive, Quantity
from hyperfed.manifests.validation.report import Report, at, show

MOST_DEVICES = 32
_MOST_TEXT = 32 << 10


class Expression(Model):
    expression: str


class DeviceSelector(Model):
    cel: Expression


class DeviceToleration(Model):
    key: str | None = None
    operator: Literal["Equal", "Exists"] | None = None
    value: str | None = None
    effect: Literal["", "NoSchedule", "NoExecute"] | None = None
    toleration_seconds: int | None = None


class CapacityRequests(Model):
    requests: dict[str, Quantity] | None = None


class DeviceChoice(Model):
    device_class_name: DnsSubdomain | None = None
    selectors: Annotated[list[DeviceSelector], Field(max_length=32)] | None = None
    allocation_mode: Literal["ExactCount", "All"] | None = None
    count: Positive | None = None
    tolerations: Annotated[list[DeviceToleration], Field(max_length=16)] | None = None
    capacity: CapacityRequests | None = None


class ExactRequest(DeviceChoice):
    admin_access: bool | None = None


class SubRequest(DeviceChoice):
    name: DnsLabel


class DeviceRequest(ExactRequest):
    """In v1beta1 it has the fields of `exactly` itself."""

    name: DnsLabel
    exactly: ExactRequest | None = None
    first_available: Annotated[list[SubRequest], Field(max_length=8)] | None = None


class DeviceConstraint(Model):
    requests: list[str] | None = None
    match_attribute: str | None = None
    distinct_attribute: str | None = None


class OpaqueConfiguration(Model):
    driver: DnsSubdomain
    parameters: Json


class DeviceConfiguration(Model):
    requests: list[str] | None = None
    opaque: OpaqueConfiguration


class DeviceClaim(Model):
    requests: Annotated[list[DeviceRequest], Field(max_length=32)] | None = None
    constraints: Annotated[list[DeviceConstraint], Field(max_length=32)] | None = None
    config: Annotated[list[DeviceConfiguration], Field(max_length=32)] | None = None


def check_devices(devices: Json, path: str, api_version: str, report: Report) -> None:
    """Check a `DeviceClaim` at `path`, in an object of that `apiVersion`."""
    if not report.sound(path):
        return
    requests = list(_items(devices, "requests", path))
    report.unique((f"{where}.name", request["name"]) for where, request in requests)
    names, choices, fewest = [], [], 0
    for where, request in requests:
        own = _choices(request, where, api_version.endswith("/v1beta1"), report)
        names.append(request["name"])
        names += [f"{request['name']}/{sub['name']}" for sub in request.get("firstAvailable", ())]
        fewest += min((choice.get("count", 1) for _, choice in own), default=0)
        choices += own
    if fewest > MOST_DEVICES:
        message = f"ask for {fewest} devices, and Kubernetes gives a claim at most {MOST_DEVICES}"
        report.error(f"{path}.requests", message, "the count is for one pod")
    for where, choice in choices:
        _check_choice(choice, where, report)
    _check_selectors(choices, path, report)
    for where, item in (*_items(devices, "constraints", path), *_items(devices, "config", path)):
        for position, name in enumerate(item.get("requests", ())):
            report.among(at(f"{where}.requests", position), name, names, "request")
    for where, constraint in _items(devices, "constraints", path):
        _check_constraint(constraint, where, report)


def _items(owner: Json, field: str, path: str) -> Iterator[tuple[str, Json]]:
    return ((at(at(path, field), i), item) for i, item in enumerate(owner.get(field) or ()))


def _choices(request: Json, path: str, inline: bool, report: Report) -> list[tuple[str, Json]]:
    own = sorted(request.keys() - {"name", "firstAvailable"})
    exact = [(path, request)] if inline and own else []
    if inline and "exactly" in own:
        report.error(f"{path}.exactly", "is not a field in v1beta1", "use resource.k8s.io/v1")
        return []
    if not inline:
        if misplaced := [field for field in own if field != "exactly"]:
            report.error(at(path, misplaced[0]), "belongs under exactly, except in v1beta1")
            return []
        exact = [(f"{path}.exactly", request["exactly"])] if own else []
    alternatives = list(_items(request, "firstAvailable", path))
    report.unique((f"{where}.name", sub["name"]) for where, sub in alternatives)
    if bool(exact) == bool(alternatives):
        first = "deviceClassName" if inline else "exactly"
        report.error(path, f"must have either {first} or firstAvailable")
    return exact + alternatives


def _check_choice(choice: Json, path: str, report: Report) -> None:
    if "deviceClassName" not in choice:
        report.error(f"{path}.deviceClassName", "is required")
    if choice.get("allocationMode") == "All" and "count" in choice:
        report.error(f"{path}.count", "can't stand beside allocationMode: All")
    for where, toleration in _items(choice, "tolerations", path):
        if toleration.get("operator") == "Exists" and toleration.get("value"):
            report.error(f"{where}.value", "must be empty with the operator Exists")
    if "capacity" in choice:
        report.warn(f"{path}.capacity", "is left to the member's scheduler")


def _check_constraint(constraint: Json, path: str, report: Report) -> None:
    fields = sorted(constraint.keys() & {"matchAttribute", "distinctAttribute"})
    if len(fields) != 1:
        report.error(path, "must have either matchAttribute or distinctAttribute")
    elif not all((name := constraint[fields[0]]).partition("/")):
        hint = "write it as in gpu.nvidia.com/productName"
        report.error(at(path, fields[0]), f"{show(name)} must have a domain", hint)
    elif "distinctAttribute" in constraint:
        report.warn(f"{path}.distinctAttribute", "is left to the member's scheduler")


def _check_selectors(choices: list[tuple[str, Json]], path: str, report: Report) -> None:
    from hyperfed.dra.cel.cost import MOST_COST  # Slow to import, and few files need them.
    from hyperfed.dra.cel.selector import SelectorError, UnsupportedError, compile_selector

    expressions = {
        f"{where}.cel.expression": selector["cel"]["expression"]
        for owner, choice in choices
        for where, selector in _items(choice, "selectors", owner)
    }
    if sum(map(len, expressions.values())) > _MOST_TEXT:
        report.error(path, f"its selectors may have {_MOST_TEXT:,} characters in all")
        return
    costs = {}
    for where, expression in expressions.items():
        try:
            costs[expression] = compile_selector(expression).cost
        except UnsupportedError as error:
            hint = "the hub will take it to match, and leave it to the member's scheduler"
            report.warn(where, f"{error}, which hyperfed can't evaluate", hint)
        except SelectorError as error:
            report.error(where, str(error))
    if sum(costs.values()) > MOST_COST:
        report.error(path, f"its selectors could together cost more than {MOST_COST:,} units")
