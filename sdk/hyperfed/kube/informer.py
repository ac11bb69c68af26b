"""Keeps a cache of one resource up to date with a list and then a watch."""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

from hyperfed.jitter import jittered
from hyperfed.jsontypes import Json
from hyperfed.kube.client import KubeClient, KubeError, Params

log = logging.getLogger(__name__)

T = TypeVar("T")
Key = tuple[str, str]

PAGE_SIZE = 250
_WATCH_SECONDS = (60, 90)  # Short, since only a watch's end shows a quiet connection is alive.
_UNSERVED_SECONDS = 3
_RETRY_SECONDS = 3
_FORBIDDEN_RETRY_SECONDS = 30  # Rights may never come, and each refusal is in the audit log.


def _whole(obj: Json) -> Any:
    return obj


class Informer(Generic[T]):
    """Calls `on_change(old, new)` whenever an entry of `items` comes, changes or goes.

    `items` is keyed by namespace ("" if none) and name. An object that was replaced under its
    name is a removal and then an addition. `on_deleted` gets the final state of an object whose
    deletion the watch showed, just before `on_change`; a removal that a later list merely implies
    has no such call. `on_status` follows each change of `synced`, `served` or `trouble`.
    `prepare` does the slow part of reading an object, before `slim`; later events wait for it.
    """

    def __init__(
        self,
        client: KubeClient,
        path: str,
        on_change: Callable[[T | None, T | None], None],
        *,
        slim: Callable[[Json], T] | None = None,
        prepare: Callable[[Json], Awaitable[Json]] | None = None,
        params: Params | None = None,
        on_deleted: Callable[[T], None] | None = None,
        on_status: Callable[[], None] | None = None,
    ) -> None:
        self.path = path
        self.items: dict[Key, T] = {}
        self.synced = asyncio.Event()
        self.served = True
        self.trouble = ""
        self.forbidden = False
        """Whether `trouble` is a lack of RBAC rights."""
        self._client = client
        self._params = dict(params or {})
        self._slim: Callable[[Json], T] = slim or _whole
        self._prepare = prepare
        self._on_change = on_change
        self._on_deleted = on_deleted
        self._on_status = on_status
        self._uids: dict[Key, str] = {}
        self._version = ""

    async def run(self) -> None:
        failures = 0
        while True:
            started = time.monotonic()
            try:
                if not self._version:
                    await self._list()
                await self._watch()
            except KubeError as error:
                await self._recover(error)
            # Even a clean end must not make us spin, if it keeps coming at once.
            failures = failures + 1 if time.monotonic() - started < 1 else 0
            if failures and self.served:
                forbidden = self.trouble and self.forbidden
                limit = _FORBIDDEN_RETRY_SECONDS if forbidden else _RETRY_SECONDS
                await asyncio.sleep(jittered(failures, 0.05, limit))

    async def _recover(self, error: KubeError) -> None:
        if error.status == 404:
            self._version = ""
            self._replace({}, {})
            self._set_status(served=False, synced=True)
            await asyncio.sleep(_UNSERVED_SECONDS)
        # A 504 says that our version is ahead of the server's, as after a restore.
        elif error.status == 410 or "Too large resource version" in error.message:
            self._version = ""
        else:
            if not self.trouble:
                log.warning("can't read %s: %s", self.path, error.message)
            self.forbidden = error.status == 403
            self._set_status(trouble=error.message)
            await asyncio.sleep(error.retry_after)

    async def _list(self) -> None:
        items: dict[Key, T] = {}
        uids: dict[Key, str] = {}
        query = {**self._params, "limit": str(PAGE_SIZE)}
        while True:
            page = await self._client.get(self.path, query)
            for obj in page.get("items") or ():
                key = _key(obj)
                item = await self._read(obj)
                # Sharing what is unchanged keeps a relist from doubling the memory.
                items[key] = self.items[key] if self.items.get(key) == item else item
                uids[key] = obj["metadata"]["uid"]
            if not page["metadata"].get("continue"):
                break
            query["continue"] = page["metadata"]["continue"]
        self._version = page["metadata"]["resourceVersion"]
        self._replace(items, uids)
        # Trouble ends only once a watch is open, or a forbidden watch would flap.
        self._set_status(synced=True, trouble=self.trouble)

    async def _watch(self) -> None:
        query = {**self._params, "resourceVersion": self._version, "allowWatchBookmarks": "true"}
        async with self._client.watch(self.path, query, random.randint(*_WATCH_SECONDS)) as events:
            self._set_status()
            async for event in events:
                kind, obj = event["type"], event["object"]
                if kind == "ERROR":
                    raise KubeError.of(obj)
                if kind == "DELETED":
                    if self._on_deleted:
                        self._on_deleted(await self._read(obj))
                    self._remove(_key(obj))
                elif kind != "BOOKMARK":
                    self._put(_key(obj), obj["metadata"]["uid"], await self._read(obj))
                self._version = obj["metadata"]["resourceVersion"]

    async def _read(self, obj: Json) -> T:
        return self._slim(await self._prepare(obj) if self._prepare else obj)

    def _replace(self, items: dict[Key, T], uids: dict[Key, str]) -> None:
        for key in [key for key in self.items if key not in items]:
            self._remove(key)
        for key, item in items.items():
            self._put(key, uids[key], item)

    def _put(self, key: Key, uid: str, item: T) -> None:
        if self._uids.get(key, uid) != uid:
            self._remove(key)
        old = self.items.get(key)
        if key not in self.items or old != item:
            self.items[key] = item
            self._uids[key] = uid
            self._on_change(old, item)

    def _remove(self, key: Key) -> None:
        if self._uids.pop(key, None) is not None:
            self._on_change(self.items.pop(key), None)

    def _set_status(self, *, served: bool = True, trouble: str = "", synced: bool = False) -> None:
        before = (self.served, self.trouble, self.synced.is_set())
        # A server that can't be reached says nothing about what it serves.
        self.served = self.served if trouble and not synced else served
        self.trouble = trouble
        if synced:
            self.synced.set()
        if self._on_status and before != (self.served, self.trouble, self.synced.is_set()):
            self._on_status()


def _key(obj: Json) -> Key:
    metadata = obj["metadata"]
    return metadata.get("namespace", ""), metadata["name"]
