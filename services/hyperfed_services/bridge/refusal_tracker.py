"""Keeps the records of refused objects up to date.

Before a job is stored it checks for policies that the hub hasn't accepted, so that the job waits
for them instead of starting without them.
"""

import asyncio
from collections.abc import Callable, Mapping

from hyperfed.errors import InvalidError, UnavailableError
from hyperfed.jsontypes import Json
from hyperfed.kube import KubeError
from hyperfed.registry import Kind
from hyperfed_hub.policy.unaccepted import Unaccepted
from hyperfed_services.bridge.admission import ObjectState
from hyperfed_services.bridge.control import Control, Key, fetch, key_of, path_to
from hyperfed_services.bridge.objects import is_for_hub, version_of
from hyperfed_services.bridge.refusals import RefusalRecords, unaccepted
from hyperfed_services.runtime.clock import Clock
from hyperfed_services.store.listers import Listers

_UNSERVED_SECONDS = 60
"""An API server that starts serves no CRD for a moment. After this long, the CRD is gone."""


class RefusalTracker:
    def __init__(
        self,
        listers: Listers,
        refusals: RefusalRecords,
        control: Control,
        states: Mapping[Key, ObjectState],
        touch: Callable[[Key], None],
        clock: Clock,
    ) -> None:
        self._clock = clock
        self._listers, self._control, self._states, self._touch = listers, control, states, touch
        self._refusals = refusals
        self._listed: dict[Key, KubeError | None] = {}
        """The collections that this turn has read. Their keys have an empty name."""
        self._unserved: dict[Key, float] = {}

    def new_turn(self) -> None:
        self._listed.clear()

    def _path(self, key: Key) -> str:
        kind, served = key[0], self._control.served.get(key[0])
        return served.path(key[1]) if served else path_to(kind.api_version, kind.plural, key[1])

    async def look_for_rules(self, namespace: str, new: bool) -> None:
        """Lists policies and queues before a job or an edit is stored, since a watch may lag."""
        kinds = [kind for kind in self._control.scope.built_in if not kind.runs]
        keys = [(kind, (namespace if kind.namespaced else "", "")) for kind in kinds]
        unread = [key for key in keys if key not in self._listed]
        for outcome in await asyncio.gather(*map(self._list, unread), return_exceptions=True):
            if outcome:
                raise outcome
        # Without that right, a job that runs can still be suspended.
        for key in keys if new else ():
            if error := self._listed[key]:
                raise InvalidError(
                    f"a {key[0].name} may concern it, and the hub can't read those: {error}"
                )

    async def _list(self, collection: Key) -> None:
        kind = collection[0]
        try:
            objects = (await self._control.client.get(self._path(collection))).get("items") or ()
        except KubeError as error:
            if error.status not in (403, 404):
                raise
            self._listed[collection] = error if error.status == 403 else None
            return
        for obj in objects:
            key = key_of(kind, obj)
            if not self._is_judged(key, obj) and is_for_hub(obj, kind):
                await self._refusals.set(kind.key, key[1], self._record(key, obj))
                self._touch(key)
        self._listed[collection] = None

    def _is_judged(self, key: Key, obj: Json) -> bool:
        return key in self._states and self._states[key].judged == version_of(obj)

    def _record(self, key: Key, obj: Json | None) -> Unaccepted | None:
        (kind, name), fault = key, ""
        if not (obj and is_for_hub(obj, kind)):
            return None
        if self._is_judged(key, obj):
            if not (fault := self._states[key].verdict.refusal):
                return None
        elif kind.runs and not self._refusals.get(kind.key, name):
            return None
        return unaccepted(kind, obj, fault, self._listers.objects[kind].get(name))

    async def settle(self, key: Key) -> None:
        """Updates an object's record after the hub has judged it, or after its deletion."""
        (kind, name), cached = key, self._control.cached(key)
        if self._record(key, cached) == self._refusals.get(kind.key, name):
            return
        # The cache may be behind the list that a record was made from.
        live = await self._fetch(key)
        await self._refusals.set(kind.key, name, self._record(key, live))
        if live and is_for_hub(live, kind) and not cached:
            raise UnavailableError("the watch has yet to bring it")

    async def _fetch(self, key: Key) -> Json | None:
        try:
            live = await fetch(self._control.client, self._path(key))
        except KubeError as error:
            if error.status != 404:
                raise
            if (
                self._clock.monotonic() - self._unserved.setdefault(key, self._clock.monotonic())
                < _UNSERVED_SECONDS
            ):
                raise
            live = None
        self._unserved.pop(key, None)
        return live

    async def resume(self, kinds: list[Kind]) -> None:
        """Takes up the records of earlier terms. `kinds` are those that the bridge looks after."""
        by_word = {kind.key: kind for kind in kinds}
        for word, name in self._refusals.names():
            if word in by_word and self._control.scope.covers(name[0]):
                self._touch((by_word[word], name))
            else:
                await self._refusals.drop(word, name)
