"""Finds the control cluster's objects that belong to a job which doesn't name them.

Those are the Services that select its pods, and the ComputeDomains whose templates it names.
"""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from hyperfed.jsontypes import Json
from hyperfed.kinds.template import Template
from hyperfed.kube import Informer
from hyperfed.registry import COMPUTE_DOMAIN, RESOURCE_CLAIM_TEMPLATE, SERVICE, Kind
from hyperfed_hub.policy.catalog import Catalog, ref_of
from hyperfed_services.bridge.control import Control, Key, path_to
from hyperfed_services.bridge.objects import is_for_hub

ATTACHED = (SERVICE, COMPUTE_DOMAIN)


def _slim(kind: Kind, obj: Json) -> Json | None:
    """Keeps what tells whose it is. One that a controller here has made stays here."""
    if obj["metadata"].get("ownerReferences") or not is_for_hub(obj, kind):
        return None
    metadata = {field: obj["metadata"][field] for field in ("namespace", "name")}
    spec = obj.get("spec") or {}
    if kind is SERVICE:
        return {"kind": kind.name, "metadata": metadata, "spec": {"selector": spec.get("selector")}}
    with suppress(KeyError, TypeError):
        template = {"name": str(spec["channel"]["resourceClaimTemplate"]["name"])}
        spec = {"channel": {"resourceClaimTemplate": template}}
        return {"kind": kind.name, "metadata": metadata, "spec": spec}
    return None


class Attached:
    """It watches a kind from the time when a job could have such an object."""

    def __init__(self, control: Control, on_change: Callable[[set[str]], None]) -> None:
        """`on_change` gets the namespaces whose jobs may now have others."""
        self._control, self._on_change = control, on_change
        self._known = Catalog()
        self._informers: dict[Kind, list[Informer[Json | None]]] = {}
        self._unstarted: list[Informer[Json | None]] = []
        self._changed: set[str] = set()
        self._wake = asyncio.Event()

    def of(self, children: Iterable[tuple[Template, str]]) -> set[Key]:
        found: set[Key] = set()
        for template, name in children:
            self._watch(SERVICE)
            found |= {(SERVICE, ref[1:]) for ref in self._known.services.selecting(template, name)}
            for named in (r for r in template.references if r.kind == RESOURCE_CLAIM_TEMPLATE.name):
                self._watch(COMPUTE_DOMAIN)
                found |= {(COMPUTE_DOMAIN, ref[1:]) for ref in self._known.channels[named]}
        return found

    def is_current(self, kind: Kind) -> bool:
        """Whether the jobs have been matched against all objects of the kind."""
        self._watch(kind)
        return not self._changed and all(each.synced.is_set() for each in self._informers[kind])

    def _watch(self, kind: Kind) -> None:
        if kind not in self._informers:
            control, slim = self._control, partial(_slim, kind)
            scopes = control.scope.namespaces or ("",)
            paths = (path_to(kind.api_version, kind.plural, (each, "")) for each in scopes)
            informers = [Informer(control.client, path, self._note, slim=slim) for path in paths]
            self._informers[kind] = informers
            self._unstarted += informers
            self._wake.set()

    def _note(self, old: Json | None, new: Json | None) -> None:
        if new:
            self._known.put(new)
        elif old:
            self._known.remove(ref_of(old))
        if obj := new or old:
            self._changed.add(obj["metadata"]["namespace"])
            self._wake.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                await self._wake.wait()
                self._wake.clear()
                while self._unstarted:
                    tasks.create_task(self._unstarted.pop().run(), name="bridge dependencies")
                changed, self._changed = self._changed, set()
                self._on_change(changed)
