"""Watches the member's dynamic resource allocation (DRA) objects, in the version that it serves."""

from functools import partial
from typing import Any

from hyperfed.dra.claims import CLAIM, TEMPLATE
from hyperfed.dra.objects import read_class, read_slice
from hyperfed.dra.taint_rules import read_taint_rule
from hyperfed.kube import Informer
from hyperfed_agent.core.cluster.devices import read_claim
from hyperfed_agent.core.model import Ref
from hyperfed_agent.watch.api_group import (
    ApiGroupWatches,
    Handlers,
    served_versions,
    version_serving,
)

_GROUP = "resource.k8s.io"
_VERSIONS = [f"{_GROUP}/{version}" for version in ("v1", "v1beta2", "v1beta1")]
_CLASS, _SLICE, _TAINT_RULE = "DeviceClass", "ResourceSlice", "DeviceTaintRule"


class DeviceWatches(ApiGroupWatches):
    async def _served_kinds(self) -> list[Ref]:
        served = await served_versions(self._client, _GROUP)
        if not (version := next((each for each in _VERSIONS if each in served), "")):
            return []
        kinds = [Ref(version, kind) for kind in (_CLASS, _SLICE, CLAIM, TEMPLATE)]
        # Rules are newer than the rest, so they may be in an alpha version, or absent.
        of_rules = await version_serving(self._client, _GROUP, "devicetaintrules")
        return [*kinds, Ref(of_rules, _TAINT_RULE)] if of_rules else kinds

    def _handlers(self, kind: Ref) -> Handlers:
        devices = self._driver.core.devices
        others: dict[str, Handlers] = {
            _CLASS: (read_class, devices.tracker.class_changed),
            _SLICE: (read_slice, devices.tracker.slice_changed),
            _TAINT_RULE: (read_taint_rule, devices.tracker.taint_rule_changed),
        }
        return others.get(kind.kind) or (partial(read_claim, kind), devices.claim_changed)

    def _report(self, failed: Informer[Any] | None, *, listed: bool) -> None:
        """Slices without their claims would show devices as free, so it is all kinds or none."""
        state = "" if self._informers and listed else None
        if failed:
            state = f"its agent can't read its DRA devices: {failed.trouble}"
        self._driver.core.devices.watches_changed(state)
