"""Works out which of the member's ResourceClaims and ResourceClaimTemplates could get devices.

It looks only at whether their DeviceClasses and any devices exist, not at selectors or counts.
"""

from collections.abc import Callable
from typing import NamedTuple

from hyperfed.jsontypes import Json
from hyperfed_agent.core import ownership
from hyperfed_agent.core.model import ObjectInfo, Ref


class DeviceClaim(NamedTuple):
    ref: Ref
    requests: tuple[tuple[str, ...], ...]
    """For each request, the DeviceClasses of which any one will do."""


def read_claim(kind: Ref, obj: Json) -> DeviceClaim | None:
    """Returns None for a ResourceClaim that was generated for one pod, since no job can name it."""
    if any(owner["kind"] == "Pod" for owner in obj["metadata"].get("ownerReferences") or ()):
        return None
    spec = obj["spec"].get("spec", obj["spec"])
    requests = (spec.get("devices") or {}).get("requests") or ()
    # v1beta1 has no `exactly`, and names the class in the request itself.
    choices = (each.get("firstAvailable") or [each.get("exactly", each)] for each in requests)
    classes = tuple(tuple(choice["deviceClassName"] for choice in some) for some in choices)
    return DeviceClaim(ownership.ref_of(kind, obj), classes)


def has_devices(resource_slice: Json) -> bool:
    return bool(resource_slice["spec"].get("devices"))


class DeviceClaims:
    def __init__(self, publish: Callable[[Ref, ObjectInfo | None], None]) -> None:
        self._publish = publish
        self._claims: dict[Ref, DeviceClaim] = {}
        self._classes: set[str | None] = set()
        self._slices = 0

    def claim_changed(self, old: DeviceClaim | None, new: DeviceClaim | None) -> None:
        if new:
            self._claims[new.ref] = new
            self._judge(new)
        elif old:
            del self._claims[old.ref]
            self._publish(old.ref, None)

    def class_changed(self, old: str | None, new: str | None) -> None:
        self._classes = self._classes - {old} | {new}
        self._judge(*self._claims.values())

    def slice_changed(self, old: bool | None, new: bool | None) -> None:
        before, self._slices = self._slices, self._slices + bool(new) - bool(old)
        if not (before and self._slices):
            self._judge(*self._claims.values())

    def _judge(self, *claims: DeviceClaim) -> None:
        for claim in claims:
            self._publish(claim.ref, ObjectInfo(claim.ref, "", False, "", False, self._lack(claim)))

    def _lack(self, claim: DeviceClaim) -> str:
        for classes in claim.requests:
            if self._classes.isdisjoint(classes):
                return f"needs the DeviceClass {' or '.join(classes)}, which isn't there"
        if claim.requests and not self._slices:
            return "needs devices, and no ResourceSlice there lists any"
        return ""
