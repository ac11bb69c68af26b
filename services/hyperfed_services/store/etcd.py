"""Talks to etcd through aetcd's stubs, with TLS, paging and several endpoints."""

import asyncio
import re
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import grpc
from aetcd import rpc

from hyperfed.errors import ConfigError, ExpiredError, HyperfedError, UnavailableError
from hyperfed.transport import CHANNEL_OPTIONS
from hyperfed_services.runtime.clock import SYSTEM_CLOCK, Clock, yield_to_loop
from hyperfed_services.store import format as fmt
from hyperfed_services.store.cipher import Cipher

T = TypeVar("T")

RETRY_SECONDS = 0.2
"""The pause before a call that etcd failed is tried again."""
MAX_OPERATIONS = 128
MAX_BYTES = 1400 << 10
"""What one transaction may hold under etcd's default limits, less a margin."""
MAX_VALUE_BYTES = 1528 << 10
"""What a value may take alone. A batch with a larger one might be committed, and never finish."""

_GUARDS = fmt.key(fmt.GUARDS, "")
_CALL_SECONDS = 5
_PROBE_SECONDS = 1.5
_PROBE_PAUSE = 0.5
_SHARE_SECONDS = 0.05
_ROUNDS_TO_SEND = 3
"""How many rounds of the event loop gRPC needs to send a call's request."""
_PAGE_KEYS = 200
_PAGE_BYTES = 8 << 20
_FULL = (
    "etcd is full, so the write was refused; running jobs go on. Delete what you no longer need; "
    "an etcd of your own must then be compacted and defragmented, and its alarm disarmed"
)


@dataclass(frozen=True, slots=True)
class EtcdSettings:
    endpoints: tuple[str, ...]
    ca: Path | None = None
    cert: Path | None = None
    key: Path | None = None


class Entry(NamedTuple):
    key: str
    value: bytes | None
    """None if the key was deleted."""
    revision: int


@dataclass(slots=True)
class Txn:
    """`writes` happen together if every condition holds. A value of None deletes its key."""

    writes: dict[str, bytes | None] = field(default_factory=dict)
    expect: dict[str, int] = field(default_factory=dict)
    """The revision at which each key was last written; 0 if it must not exist."""
    quiet: dict[str, int] = field(default_factory=dict)
    """Prefixes under which no key was written after the given revision. 0 means empty."""
    leases: dict[str, int] = field(default_factory=dict)
    """For keys that are to go when a lease runs out."""
    sources: dict[str, object] = field(default_factory=dict)
    """The objects that values were encoded from. The cache keeps these instead of decoding."""

    def has_room_for(self, writes: Mapping[str, bytes | None]) -> bool:
        return not self.writes or fits(self.writes | dict(writes))


def fits(writes: Mapping[str, bytes | None]) -> bool:
    """Whether one transaction holds them."""
    size = sum(map(len, writes)) + sum(map(len, filter(None, writes.values())))
    # A few conditions are added when it is sent, and they count too.
    return len(writes) <= MAX_OPERATIONS - 8 and size <= MAX_BYTES


class Result(NamedTuple):
    done: bool
    revision: int
    """If done: etcd's revision afterwards. If not: the latest write to an expected key."""


class StoreFullError(HyperfedError):
    """etcd has reached its quota."""


def _end_of(prefix: str) -> bytes:
    raw = prefix.encode()
    return raw[:-1] + bytes([raw[-1] + 1])


def _next_page_keys(last: Any) -> int:
    """For each page etcd counts all the keys that are left, so many keys need long pages."""
    fitting: int = _PAGE_BYTES * len(last.kvs) // last.ByteSize()
    return max(min(fitting, int(last.count) // 10), _PAGE_KEYS)


async def ahead(items: AsyncIterator[T]) -> AsyncGenerator[T]:
    """Yields the same items, and fetches each while the one before it is being used."""
    coming = asyncio.ensure_future(anext(items, None))
    try:
        while (item := await coming) is not None:
            coming = asyncio.ensure_future(anext(items, None))
            for _ in range(_ROUNDS_TO_SEND):
                await yield_to_loop()
            yield item
    finally:
        coming.cancel()
        await asyncio.gather(coming, return_exceptions=True)


def _check_pems(settings: EtcdSettings) -> None:
    """Raises ConfigError for bad files, with which gRPC would only keep failing to connect."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if settings.ca:
            context.load_verify_locations(settings.ca)
    except ssl.SSLError:
        raise ConfigError(f"{settings.ca} holds no PEM certificate") from None
    try:
        if settings.cert:
            context.load_cert_chain(settings.cert, settings.key, password="")
    except ssl.SSLError:
        raise ConfigError(
            f"{settings.cert} and {settings.key} are not a PEM certificate and its unencrypted key"
        ) from None


def _channel(endpoint: str, settings: EtcdSettings) -> grpc.aio.Channel:
    if not (url := re.fullmatch(r"(https?)://([\w.:\[\]-]+)/?", endpoint, re.ASCII)):
        raise ConfigError(f"{endpoint!r} is not an etcd address such as https://etcd:2379")
    # etcd bounds a page or a batch of events by their number, and not by their size.
    own = {"grpc.enable_http_proxy": 0, "grpc.max_receive_message_length": -1}
    own["grpc.max_reconnect_backoff_ms"] = 500  # The hub can do nothing until etcd is back.
    options = [*(dict(CHANNEL_OPTIONS) | own).items()]
    if url[1] == "http":
        return grpc.aio.insecure_channel(url[2], options)
    try:
        pems = [p.read_bytes() if p else None for p in (settings.ca, settings.key, settings.cert)]
    except OSError as error:
        raise ConfigError(f"can't read {error.filename}: {error.strerror}") from error
    _check_pems(settings)
    return grpc.aio.secure_channel(url[2], grpc.ssl_channel_credentials(*pems), options)


class _Endpoint:
    def __init__(self, address: str, settings: EtcdSettings) -> None:
        self.address = address
        self.channel = _channel(address, settings)
        self.kv = rpc.KVStub(self.channel)
        self.lease = rpc.LeaseStub(self.channel)
        self.watch = rpc.WatchStub(self.channel)
        self.maintenance = rpc.MaintenanceStub(self.channel)
        self.calls: set[Any] = set()


class Etcd:
    """A call that fails raises UnavailableError, and the next one tries the next endpoint."""

    def __init__(self, settings: EtcdSettings, clock: Clock = SYSTEM_CLOCK) -> None:
        self._clock = clock
        self._endpoints = [_Endpoint(address, settings) for address in settings.endpoints]
        self.answered = clock.monotonic()
        """When a read or write last went through, which takes a member that has a quorum."""
        self.cipher: Cipher | None = None
        """Values pass through it both ways. Without one, they go as they are."""
        self.watched: int | None = None
        """The revision up to which a watch has delivered, once there has been one."""
        self.being_read: list[int] = []
        """The revisions that backups are reading."""
        self._last_read: asyncio.Task[int] | None = None
        self._next_read: asyncio.Task[int] | None = None

    def compactable(self, latest: int) -> int:
        """Returns the revision up to which this process needs no history.

        etcd 3.4 drops the deletions at a compacted revision from a watch that has yet to get them.
        """
        return min(latest, self.watched or latest, *self.being_read)

    def encrypted(self, key: str, value: bytes) -> bytes:
        return self.cipher.encrypt(key, value) if self.cipher else value

    def _entry(self, kv: Any, raw: bool = False) -> Entry:
        key = kv.key.decode()
        value = self.cipher.decrypt(key, kv.value) if self.cipher and not raw else kv.value
        return Entry(key, value, kv.mod_revision)

    async def close(self) -> None:
        for endpoint in self._endpoints:
            await endpoint.channel.close()

    def _failure(self, endpoint: _Endpoint, error: grpc.aio.AioRpcError) -> HyperfedError:
        details = error.details() or error.code().name
        if error.code() is grpc.StatusCode.OUT_OF_RANGE:
            return ExpiredError("etcd doesn't have that resource version; list again")
        if "space exceeded" in details:
            return StoreFullError(_FULL)
        if self._endpoints[0] is endpoint:
            self._endpoints.append(self._endpoints.pop(0))
        return UnavailableError(f"etcd at {endpoint.address} is unavailable: {details}")

    @contextmanager
    def _running(self, endpoint: _Endpoint, call: Any) -> Iterator[None]:
        endpoint.calls.add(call)
        try:
            yield
        except grpc.aio.AioRpcError as error:
            raise self._failure(endpoint, error) from None
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise UnavailableError(f"etcd at {endpoint.address} stopped answering") from None
        finally:
            endpoint.calls.discard(call)
            call.cancel()

    async def call(
        self, service: str, method: str, request: Any, seconds: float = _CALL_SECONDS
    ) -> Any:
        endpoint = self._endpoints[0]
        call = getattr(getattr(endpoint, service), method)(request, timeout=seconds)
        with self._running(endpoint, call):
            response = await call
        if service == "kv":
            self.answered = self._clock.monotonic()
        return response

    async def probe(self) -> None:
        """Ends the calls to a member that has gone silent, since a watch would wait for ever."""
        while True:
            with suppress(UnavailableError):
                if self.silence >= _PROBE_PAUSE:
                    await self.revision(_PROBE_SECONDS)
            for abandoned in self._endpoints[1:]:
                for call in list(abandoned.calls):
                    call.cancel()
            await self._clock.sleep(max(_PROBE_PAUSE - self.silence, _PROBE_PAUSE / 5))

    @property
    def silence(self) -> float:
        return self._clock.monotonic() - self.answered

    async def revision(self, seconds: float = _CALL_SECONDS) -> int:
        """Returns etcd's revision. No write acknowledged before this call has a higher one."""
        request = rpc.RangeRequest(key=b"/", count_only=True)
        revision: int = (await self.call("kv", "Range", request, seconds)).header.revision
        return revision

    async def shared_revision(self) -> int:
        """Like `revision`, but concurrent callers share one read that begins after their calls."""
        if not self._next_read:
            self._next_read = asyncio.create_task(self._read_next(), name="etcd-revision")
            # Its callers may all have hung up.
            self._next_read.add_done_callback(lambda read: read.cancelled() or read.exception())
        return await asyncio.shield(self._next_read)

    async def _read_next(self) -> int:
        if self._last_read and not self._last_read.done():
            with suppress(TimeoutError):
                async with self._clock.timeout(_SHARE_SECONDS):
                    await asyncio.wait([self._last_read])
        self._last_read, self._next_read = self._next_read, None
        return await self.revision()

    async def unchanged(self, prefix: str, since: int, until: int, keys: int) -> bool:
        """Whether a prefix that had this many keys at one revision is the same at another."""
        span = {"key": prefix.encode(), "range_end": _end_of(prefix), "revision": until}
        request = rpc.RangeRequest(**span, min_mod_revision=since + 1, keys_only=True, limit=1)
        response = await self.call("kv", "Range", request)
        return not response.kvs and response.count == keys

    async def delete(self, key: str, *, prefix: bool = False) -> int:
        """Unconditional. It is the one write that a full etcd always takes."""
        end = _end_of(key) if prefix else b""
        request = rpc.DeleteRangeRequest(key=key.encode(), range_end=end)
        revision: int = (await self.call("kv", "DeleteRange", request)).header.revision
        return revision

    async def get(self, key: str) -> Entry:
        response = await self.call("kv", "Range", rpc.RangeRequest(key=key.encode()))
        found = response.kvs
        return self._entry(found[0]) if found else Entry(key, None, 0)

    async def read(self, prefix: str, revision: int = 0) -> tuple[list[Entry], int]:
        """Everything under a prefix at one revision, by default the latest."""
        pages = [page async for page in self.pages(prefix, revision)]
        return [entry for entries, _ in pages for entry in entries], pages[0][1]

    async def pages(
        self, prefix: str, revision: int = 0, *, raw: bool = False
    ) -> AsyncIterator[tuple[list[Entry], int]]:
        request = rpc.RangeRequest(
            key=prefix.encode(), range_end=_end_of(prefix), limit=_PAGE_KEYS, revision=revision
        )
        growing = True
        while True:
            try:
                response = await self.call("kv", "Range", request)
            except UnavailableError:
                if request.limit == _PAGE_KEYS:
                    raise
                # Its values may have been far larger than those before them.
                request.limit, growing = _PAGE_KEYS, False
                continue
            request.revision = request.revision or response.header.revision
            entries = [self._entry(kv, raw) for kv in response.kvs]
            yield entries, request.revision
            if not response.more:
                return
            request.key = response.kvs[-1].key + b"\0"
            if growing:
                request.limit = _next_page_keys(response)

    async def commit(self, txn: Txn) -> Result:
        """After StoreFullError nothing was written, unless the transaction only deletes."""
        request = rpc.TxnRequest()
        for key, revision in txn.expect.items():
            request.compare.add(key=key.encode(), target="MOD", mod_revision=revision)
            read = request.failure.add().request_range
            read.key, read.keys_only = key.encode(), True
        for prefix, revision in txn.quiet.items():
            span = {"key": prefix.encode(), "range_end": _end_of(prefix)}
            request.compare.add(**span, target="MOD", result="LESS", mod_revision=revision + 1)
            if not revision:
                request.failure.add(request_range=rpc.RangeRequest(**span, keys_only=True))
        for key, value in txn.writes.items():
            if value is None:
                request.success.add(request_delete_range=rpc.DeleteRangeRequest(key=key.encode()))
            else:
                put = request.success.add().request_put
                put.key, put.value = key.encode(), self.encrypted(key, value)
                put.lease = txn.leases.get(key, 0)
        try:
            response = await self.call("kv", "Txn", request)
        except StoreFullError:
            if revision := await self._written_at(txn):
                return Result(True, revision)
            raise
        if response.succeeded:
            return Result(True, response.header.revision)
        seen = [kv.mod_revision for part in response.responses for kv in part.response_range.kvs]
        return Result(False, max(seen, default=0))

    async def _written_at(self, txn: Txn) -> int:
        """etcd carries out a transaction that reaches the quota in its log, and yet refuses it.

        Returns the revision of this one if that happened, and else 0.
        """
        # Any write puts the same value in a guard, so that tells only if nothing else can.
        telling = [k for k, value in txn.writes.items() if not (value and k.startswith(_GUARDS))]
        revisions = set()
        for key in telling or txn.writes:
            _, value, revision = await self.get(key)
            if value != txn.writes[key] or revision == txn.expect.get(key):
                return 0
            revisions.add(revision)
        if not any(revisions):
            revisions = {(await self.get(k)).revision for k, v in txn.writes.items() if v}
        return max(revisions, default=0)

    async def watch(self, prefix: str, after: int) -> AsyncIterator[Sequence[Entry]]:
        """Yields an empty list, and then whole transactions. Raises ExpiredError if compacted."""
        endpoint = self._endpoints[0]
        create = rpc.WatchCreateRequest(
            key=prefix.encode(), range_end=_end_of(prefix), start_revision=after + 1
        )
        self.watched = after
        # Without the metadata, a member that is cut off from its quorum would stay silent.
        call = endpoint.watch.Watch(
            iter([rpc.WatchRequest(create_request=create)]), metadata=(("hasleader", "true"),)
        )
        with self._running(endpoint, call):
            async for response in call:
                if response.compact_revision or 0 < response.header.revision < after:
                    raise ExpiredError(f"etcd doesn't have the changes since revision {after}")
                if response.canceled:
                    break
                if response.events:
                    self.watched = response.events[-1].kv.mod_revision
                yield [
                    Entry(e.kv.key.decode(), None, e.kv.mod_revision)
                    if e.type
                    else self._entry(e.kv)
                    for e in response.events
                ]
        raise UnavailableError(f"etcd at {endpoint.address} ended the watch")

    async def grant(self, seconds: int) -> int:
        lease: int = (await self.call("lease", "LeaseGrant", rpc.LeaseGrantRequest(TTL=seconds))).ID
        return lease

    async def keep_alive(self, lease: int) -> bool:
        """False if the lease has run out."""
        endpoint = self._endpoints[0]
        requests = iter([rpc.LeaseKeepAliveRequest(ID=lease)])
        call = endpoint.lease.LeaseKeepAlive(requests, timeout=_PROBE_SECONDS)
        with self._running(endpoint, call):
            return any([response.TTL > 0 async for response in call])

    async def revoke(self, lease: int) -> None:
        await self.call("lease", "LeaseRevoke", rpc.LeaseRevokeRequest(ID=lease))
