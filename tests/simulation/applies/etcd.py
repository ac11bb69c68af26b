"""Models etcd behind its gRPC stubs: revisions, watches, limits, the quota and compaction."""

import asyncio
import bisect
from types import SimpleNamespace

import grpc
from aetcd import rpc

from hyperfed_services.store.etcd import Etcd, EtcdSettings

_REQUEST_BYTES = 1536 << 10


def _error(code, details):
    return grpc.aio.AioRpcError(code, grpc.aio.Metadata(), grpc.aio.Metadata(), details)


def no_space():
    return _error(grpc.StatusCode.RESOURCE_EXHAUSTED, "mvcc: database space exceeded")


def timed_out():
    return _error(grpc.StatusCode.DEADLINE_EXCEEDED, "deadline exceeded")


class Server:
    def __init__(self, operations, quota):
        self.operations, self.quota = operations, quota
        self.revision, self.compacted = 1, 0
        self.size, self.alarm = 0, False
        """The file doesn't shrink until it is defragmented."""
        self.log = {}
        """Each revision's keys with their values, or None for a deletion."""
        self.weights = {}
        """What some keys' values count as, in bytes."""
        self.on_write = lambda changes: None
        self.moved = asyncio.Event()
        self._keys, self._versions, self._used = [], {}, 0

    def span(self, key, end=b"", revision=0):
        """The keys that exist there, each with its value and its last write."""
        first, last = (bisect.bisect_left(self._keys, k) for k in (key, end or key + b"\0"))
        for name in self._keys[first:last]:
            versions = (v for v in reversed(self._versions[name]) if v[0] <= (revision or v[0]))
            at, value = next(versions, (0, None))
            if value is not None:
                yield name, value, at

    def write(self, changes):
        if not (changes := {k: v for k, v in changes.items() if v or any(self.span(k))}):
            return
        self.revision += 1
        self.log[self.revision] = changes
        for key, value in changes.items():
            if key not in self._versions:
                bisect.insort(self._keys, key)
            self._versions.setdefault(key, []).append((self.revision, value))
            self._used += self._cost(key, value)
        self.size = max(self.size, self._used)
        self.on_write(changes)
        self.moved.set()
        self.moved = asyncio.Event()

    def _cost(self, key, value):
        return len(key) + (self.weights.get(key, len(value)) if value else 0)

    def _has_room(self, txn):
        puts = [op.request_put for op in txn.success if op.HasField("request_put")]
        return self.size + sum(len(put.key) + len(put.value) for put in puts) < self.quota

    def admit(self, method, request):
        """What a member checks before a request goes into the log."""
        if method != "Txn":
            return
        longest = max(map(len, (request.compare, request.success, request.failure)))
        assert longest <= self.operations, "too many operations in a transaction"
        assert request.ByteSize() <= _REQUEST_BYTES, "a request is too large"
        if not self._has_room(request):
            self.alarm = True
            raise no_space()

    def Range(self, request):
        if 0 < request.revision < self.compacted:
            raise _error(grpc.StatusCode.OUT_OF_RANGE, "required revision has been compacted")
        found = list(self.span(request.key, request.range_end, request.revision))
        response = rpc.RangeResponse(header={"revision": self.revision}, count=len(found))
        found = [] if request.count_only else [f for f in found if f[2] >= request.min_mod_revision]
        for key, value, at in found[: request.limit or None]:
            response.kvs.add(key=key, value=b"" if request.keys_only else value, mod_revision=at)
        response.more = len(response.kvs) < len(found)
        return response

    def DeleteRange(self, request):
        self.write({key: None for key, _, _ in self.span(request.key, request.range_end)})
        return rpc.DeleteRangeResponse(header={"revision": self.revision})

    def _holds(self, compare):
        revisions = [at for _, _, at in self.span(compare.key, compare.range_end)] or [0]
        if compare.result == compare.LESS:
            return max(revisions) < compare.mod_revision
        return set(revisions) == {compare.mod_revision}

    def Txn(self, request):
        if self.alarm and any(op.HasField("request_put") for op in request.success):
            raise no_space()
        room = self._has_room(request)
        response = rpc.TxnResponse(succeeded=all(map(self._holds, request.compare)))
        if response.succeeded:
            self.write(
                {
                    op.request_put.key or op.request_delete_range.key: op.request_put.value or None
                    for op in request.success
                }
            )
        else:
            for op in request.failure:
                response.responses.add(response_range=self.Range(op.request_range))
        if not room:  # As in etcd, the writes stay.
            self.alarm = True
            raise no_space()
        response.header.revision = self.revision
        return response

    def Compact(self, request):
        if request.revision <= self.compacted:
            raise _error(grpc.StatusCode.OUT_OF_RANGE, "required revision has been compacted")
        self.compacted, self._used = request.revision, 0
        for key, versions in self._versions.items():
            old = [v for v in versions if v[0] <= self.compacted][-1:]
            versions[:] = [v for v in old if v[1]] + [v for v in versions if v[0] > self.compacted]
            self._used += sum(self._cost(key, value) for _, value in versions)
        # etcd 3.4.16 forgets the deletions at that very revision, and tells no watch.
        self.log[self.compacted] = {k: v for k, v in self.log[self.compacted].items() if v}

    def Defragment(self, request):
        self.size = self._used

    def Status(self, request):
        sizes = {"dbSize": self.size, "dbSizeInUse": self._used}
        errors = ["alarm:NOSPACE"] * self.alarm
        return rpc.StatusResponse(header={"revision": self.revision}, errors=errors, **sizes)

    def Alarm(self, request):
        self.alarm = False


class _Call:
    def __init__(self, steps):
        self._steps = steps

    def __await__(self):
        return self._steps.__await__()

    def __aiter__(self):
        return self._steps

    def cancel(self):
        pass


class Link:
    """One process's connection. A request that was sent arrives, whatever becomes of its sender."""

    def __init__(self, server, delay):
        self.server, self.delay = server, delay
        self.dead = False
        self.carry = self.deliver
        """Takes each write to etcd. A fault goes here."""
        self.responsive = asyncio.Event()
        """While it is clear the process is frozen, and hears nothing."""
        self.responsive.set()

    def client(self, clock):
        etcd = Etcd(EtcdSettings(()), clock)
        services = dict.fromkeys(("kv", "maintenance", "watch"), self)
        etcd._endpoints = [SimpleNamespace(address="the model", calls=set(), **services)]
        return etcd

    async def deliver(self, method, request, meanwhile=lambda: None):
        await asyncio.sleep(self.delay())
        self.server.admit(method, request)
        meanwhile()
        return getattr(self.server, method)(request)

    def __getattr__(self, method):
        return lambda request, timeout: _Call(self._call(method, request))

    async def _call(self, method, request):
        if self.dead:
            raise timed_out()
        carry = self.carry if method in ("Txn", "DeleteRange") else self.deliver
        sent = asyncio.create_task(carry(method, request))
        sent.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.wait([sent])
        await asyncio.sleep(self.delay())
        await self.responsive.wait()
        return sent.result()

    def Watch(self, requests, metadata):
        return _Call(self._watch(next(requests).create_request))

    async def _watch(self, request):
        server, revision = self.server, request.start_revision
        while True:
            await asyncio.sleep(self.delay())
            await self.responsive.wait()
            response = rpc.WatchResponse(header={"revision": server.revision})
            if revision < server.compacted:
                response.compact_revision = server.compacted
            for at in range(revision, server.revision + 1):
                for key, value in server.log[at].items():
                    if request.key <= key < request.range_end:
                        kv = {"key": key, "value": value or b"", "mod_revision": at}
                        response.events.add(type="PUT" if value else "DELETE", kv=kv)
            revision = server.revision + 1
            yield response
            if revision > server.revision:
                await server.moved.wait()
