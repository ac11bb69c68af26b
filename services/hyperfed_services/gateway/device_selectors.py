"""Keeps the selectors of the hub's DRA claims that only agents can evaluate."""

from hyperfed.dra.identity import identity_selectors
from hyperfed.jsontypes import Json
from hyperfed.kinds.podsets import Ref
from hyperfed_hub.model.reports import CLAIM_KINDS
from hyperfed_hub.policy.catalog import ref_of
from hyperfed_services.store.indexer import Delta


class DeviceSelectors:
    def __init__(self) -> None:
        self.expressions: list[str] = []
        self._claims: dict[Ref, Json] = {}
        """Those that have any such selector."""

    def follow(self, delta: Delta) -> None:
        changed = False
        for old, new in delta.objects:
            if old and old.kind.name in CLAIM_KINDS:
                changed |= self._claims.pop(ref_of(old.object), None) is not None
            if new and new.kind.name in CLAIM_KINDS and identity_selectors([new.object]):
                self._claims[ref_of(new.object)], changed = new.object, True
        if changed:
            self.expressions = identity_selectors(self._claims.values())
