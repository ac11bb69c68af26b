"""Caches a member's objects through informers, and carries out the writes of a Plan."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress

from hyperfed.jsontypes import Json
from hyperfed.kube import Informer, KubeClient, KubeError
from hyperfed_sandbox.standin.objects import Key, header_of, key_of, path_of, timestamp
from hyperfed_sandbox.standin.plan import Notice, Plan, Write

log = logging.getLogger(__name__)

Failures = list[tuple[Write, KubeError]]
OnChange = Callable[[str, Json | None, Json | None], None]

REFUSED = (400, 403, 422)

_RETRY_SECONDS = 0.25
_AT_ONCE = 16
_ECHO_SECONDS = 20


def next_time(plan: Plan, failures: Failures) -> float:
    for write, error in failures:
        if error.status not in (0, 404, 409):
            log.warning("can't %s %s %s: %s", write.verb, write.kind, key_of(write.obj)[1], error)
    return time.time() + _RETRY_SECONDS if failures else plan.wake_at


class ObjectCache:
    """`carry_out` returns only once the cache shows its writes, so nothing is decided twice."""

    def __init__(self, client: KubeClient, kinds: Iterable[str], on_change: OnChange) -> None:
        self._client = client
        self._on_change = on_change
        self._informers = {kind: self._informer(kind) for kind in kinds}
        self._optional: set[str] = set()
        self._polling = asyncio.Lock()
        self._slots = asyncio.Semaphore(_AT_ONCE)
        self._echoes: dict[tuple[str, Key], set[asyncio.Event]] = defaultdict(set)
        self._said: dict[str, list[tuple[str, str]]] = {}

    def __getitem__(self, kind: str) -> dict[Key, Json]:
        return self._informers[kind].items

    def __contains__(self, kind: str) -> bool:
        return kind in self._informers

    def has_crd(self, kind: str) -> bool:
        return self._informers[kind].served

    @property
    def current(self) -> bool:
        # Somebody may delete the CRD of an optional kind, and the rest must go on.
        return all(
            informer.synced.is_set() and (kind in self._optional or not informer.trouble)
            for kind, informer in self._informers.items()
        )

    async def until_current(self) -> None:
        # Thousands may wait here during an outage, and only the first has to poll.
        async with self._polling:
            while not self.current:
                await asyncio.sleep(0.1)

    async def run(self, optional: Iterable[str] = ()) -> None:
        """Of the `optional` kinds, it follows those that are served now."""
        self._optional = {kind for kind in optional if await self._serves(kind)}
        self._informers |= {kind: self._informer(kind) for kind in self._optional}
        await asyncio.gather(*(informer.run() for informer in self._informers.values()))

    async def carry_out(self, plan: Plan) -> Failures:
        """Return the failures of the first step that has any."""
        for step in plan.steps:
            errors = await asyncio.gather(*map(self._write, step))
            if failures := [(w, error) for w, error in zip(step, errors, strict=True) if error]:
                return failures
        await self.announce(plan.notices)
        return []

    async def announce(self, notices: list[Notice]) -> None:
        by_object = defaultdict[str, list[Notice]](list)
        for notice in notices:
            by_object[notice.obj["metadata"]["uid"]].append(notice)

        async def record(uid: str, batch: list[Notice]) -> None:
            gist = [(notice.reason, notice.message) for notice in batch]
            if self._said.get(uid) != gist or not batch[0].warning:
                with suppress(KubeError):  # Events are best effort in any cluster.
                    for notice in batch:
                        await self._record(notice)
                    self._said[uid] = gist

        await asyncio.gather(*(record(uid, batch) for uid, batch in by_object.items()))

    async def _serves(self, kind: str) -> bool:
        while True:
            try:
                return bool(await self._client.get(path_of(kind), {"limit": "1"}))
            except KubeError as error:
                if error.status == 404:
                    return False
            await asyncio.sleep(_RETRY_SECONDS)

    def _informer(self, kind: str) -> Informer[Json]:
        def changed(old: Json | None, new: Json | None) -> None:
            obj = new or old
            assert obj
            if new is None:
                self._said.pop(obj["metadata"]["uid"], None)
            for echo in self._echoes.get((kind, key_of(obj)), ()):
                echo.set()
            self._on_change(kind, old, new)

        def slim(obj: Json) -> Json:
            obj["metadata"].pop("managedFields", None)
            # Lists of built-in kinds leave these out, and watches don't.
            return obj | header_of(kind)

        return Informer(self._client, path_of(kind), changed, slim=slim)

    async def _write(self, write: Write) -> KubeError | None:
        address, echo = (write.kind, key_of(write.obj)), asyncio.Event()
        self._echoes[address].add(echo)
        try:
            async with self._slots:
                answer = await self._send(write)
            with suppress(TimeoutError):
                async with asyncio.timeout(_ECHO_SECONDS):
                    while not self._shows(write, answer, echo.is_set()):
                        echo.clear()
                        await echo.wait()
        except KubeError as error:
            return error
        finally:
            self._echoes[address].discard(echo)
            if not self._echoes[address]:
                del self._echoes[address]
        return None

    def _shows(self, write: Write, answer: Json, changed: bool) -> bool:
        seen = self[write.kind].get(key_of(write.obj))
        if write.verb == "create":
            return changed or seen is not None
        if seen is None or seen["metadata"]["uid"] != write.obj["metadata"]["uid"]:
            return True
        if write.verb == "bind":
            return "nodeName" in seen["spec"]
        if write.verb == "delete":
            return "deletionTimestamp" in seen["metadata"]
        if write.verb == "release":
            return not seen["metadata"].get("deletionGracePeriodSeconds")
        # Versions are opaque in general, but these are etcd's revisions.
        return int(seen["metadata"]["resourceVersion"]) >= int(
            answer["metadata"]["resourceVersion"]
        )

    async def _send(self, write: Write) -> Json:
        client, (namespace, name) = self._client, key_of(write.obj)
        path = path_of(write.kind, namespace, name)
        uid = write.obj["metadata"].get("uid")
        match write.verb:
            case "create":
                header = header_of(write.kind)
                return await client.create(path_of(write.kind, namespace), header | write.obj)
            case "update":
                return await client.replace(path, write.obj)
            case "status":
                return await client.replace(f"{path}/status", write.obj)
            case "patch":
                metadata = write.body.get("metadata", {}) | {"uid": uid}
                return await client.patch(path, write.body | {"metadata": metadata})
            case "bind":
                own = {"name": name, "uid": uid, "annotations": write.body.get("annotations")}
                binding = {"metadata": own, "target": {"name": write.body["name"]}}
                return await client.create(f"{path}/binding", binding)
            case "delete":
                return await client.delete(path, uid=uid)
            case "release":
                return await client.delete(path, uid=uid, grace_seconds=0)

    async def _record(self, notice: Notice) -> None:
        namespace, name = key_of(notice.obj)
        now = timestamp(time.time())
        event = {
            "metadata": {"name": f"{name[:200]}.{time.time_ns():x}"},
            "involvedObject": {
                **header_of(notice.kind),
                "namespace": namespace,
                "name": name,
                "uid": notice.obj["metadata"]["uid"],
            },
            "reason": notice.reason,
            "message": notice.message,
            "type": "Warning" if notice.warning else "Normal",
            "source": {"component": "volcano-standin"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        async with self._slots:
            await self._client.create(path_of("Event", namespace), event)
