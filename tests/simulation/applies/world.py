"""Runs one large apply or deletion, with a fault at one of its writes, while two hubs work.

The hubs' writers, watch cache, etcd client, encryption, audit log and backups are the real ones,
and so is the recovery of a full etcd.
"""

import asyncio
import logging
import random
from collections import Counter
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import orjson

from hyperfed import errors, manifests
from hyperfed.registry import CONFIG_MAP, kind_of
from hyperfed_services.access.audit import AuditLog
from hyperfed_services.access.roles import ADMIN, acting_as
from hyperfed_services.api.deletion import Wanted
from hyperfed_services.api.writer import ObjectWriter
from hyperfed_services.maintenance.archive import unpack
from hyperfed_services.maintenance.backup import Backups
from hyperfed_services.maintenance.compaction import maintain_own_etcd
from hyperfed_services.store import etcd as client
from hyperfed_services.store import format as fmt
from hyperfed_services.store.cipher import Cipher
from hyperfed_services.store.etcd import StoreFullError, Txn
from tests.services.objects import config_map, job
from tests.services.stores import open_writer
from tests.simulation.applies.etcd import Link, Server, timed_out
from tests.simulation.applies.loop import CLOCK, VirtualLoop
from tests.simulation.applies.oracle import CLEARED, GONE, KEPT, Oracle, shown, version_of
from tests.simulation.timeline import Violation
from tests.simulation.world import Result

FAULTS = (
    *("crash before the write", "crash after the write", "crash, and the write comes late"),
    *("answer lost", "freeze", "caller hangs up"),
    *("full before the write", "full during the write", "full, and crash"),
)
_QUOTA = 1 << 26
_BALLAST = fmt.key(fmt.SUMMARIES, "ballast").encode()
_LONG_SECONDS = 7
"""Longer than other hubs wait for a batch."""
_MOST_SECONDS = 200
_CIPHER = Cipher(Path(__file__).parent, b"simulation")


class Size(NamedTuple):
    objects: int
    operations: int
    writes: int
    """How many writes to etcd the apply takes."""


SMALL, FULL = Size(17, 16, 11), Size(2000, client.MAX_OPERATIONS, 54)
"""Small transactions give a small apply as many kinds of step as a large one has."""


@cache
def _object(name, version):
    obj = job(name) if name.endswith(("-1", "-10")) else config_map(name, "x" * 200)
    obj["metadata"] |= {"labels": {"version": version}}
    return manifests.check(obj)[0]


class _AuditLog(AuditLog):
    def __init__(self, world, hub):
        super().__init__(Path("-"), hub.store, CLOCK)
        self._logged, self._link = world.logged, hub.link

    def _write(self, lines):
        for line in map(orjson.loads, lines.splitlines()) if not self._link.dead else ():
            if line["outcome"] == "started":
                self._logged.add((line["write"], line["name"]))
            elif line["outcome"] != "unknown":
                self._logged.discard((line["write"], line["name"]))


class Hub:
    """One life of a process."""

    def __init__(self, world, name):
        self._world, self.name = world, name
        self.link = Link(world.server, world.delay)
        self.store = open_writer(self.link.client(CLOCK), CLOCK)
        self.store.etcd.cipher = _CIPHER
        self.writer = ObjectWriter(self.store, None, CLOCK)
        self._tasks = []
        _AuditLog(world, self)

    async def start(self):
        store, oracle = self.store, self._world.oracle
        store.listers.listen(
            lambda delta: delta.objects and oracle.check(self.name, shown(store.listers))
        )
        await store.cache.load()
        self.run(store.cache.follow())
        self.run(store.batches.finish_abandoned())
        return self

    def run(self, work):
        self._tasks.append(task := asyncio.create_task(work))
        task.add_done_callback(self._world.ended)
        return task

    def crash(self):
        self.link.dead = True
        for task in self._tasks:
            task.cancel()

    async def schedule(self):
        """As the controller does, it writes only if the job is as it saw it."""
        store = self.store
        while True:
            for uid, stored in list(store.listers.workloads.items()):
                record = fmt.encode({"version": version_of(stored.object)})
                expect = {fmt.object_key(stored.kind, stored.name): stored.revision}
                with suppress(errors.HyperfedError):
                    await store.commit(Txn({fmt.key(fmt.STATUSES, uid): record}, expect))
            await self._world.pause(2)


class World:
    def __init__(self, seed, size):
        self.random, self.size = random.Random(seed), size
        self.fault, self.point = FAULTS[seed % len(FAULTS)], seed // len(FAULTS) % size.writes
        self.deletes = seed // len(every_fault(size)) % 2
        self.server = Server(size.operations, _QUOTA)
        self.logged = set()
        """The names in the lines of writes that may still land."""
        self.oracle = Oracle(
            self.server, _CIPHER, lambda name: any(name == n for _, n in self.logged)
        )
        self.trace, self.tally = [], Counter()
        self.hubs, self.errors, self.refused = {}, [], []
        self._struck = asyncio.Event()

    def delay(self):
        return self.random.expovariate(1 / self.random.choice((0.001, 0.001, 0.02)))

    async def pause(self, most=0.5):
        await asyncio.sleep(self.random.uniform(0, most if self._struck.is_set() else 0.2))

    def count(self, what, who):
        self.tally[what] += 1
        self.trace.append((asyncio.get_running_loop().time(), who, what))

    def ended(self, task):
        if not task.cancelled() and task.exception():
            self.errors.append(task.exception())

    async def start(self, name):
        self.hubs[name] = await Hub(self, name).start()
        return self.hubs[name]

    async def apply(self, hub, group, version, count):
        names = [f"{group}-{number}" for number in range(count)]
        self.oracle.asked[group, version] = set(names)
        objects = [_object(name, version) for name in names]
        return await self._answer(hub, group, version, lambda: hub.writer.apply(objects))

    async def _delete_all(self, hub):
        """Without the resort to single deletions that a full etcd would bring."""
        self.oracle.emptied.add("ours")
        objects = (_object(name, "1") for name in sorted(self.oracle.asked["ours", "1"]))
        wanted = [Wanted(kind_of(obj), ("default", obj["metadata"]["name"])) for obj in objects]
        return await self._answer(hub, "ours", GONE, lambda: hub.writer._delete_together(wanted))

    async def _answer(self, hub, group, version, call):
        try:
            await hub.store.cache.sync()
            await call()
        except StoreFullError:
            self.refused.append((group, version))
            return "refused"
        except errors.UnavailableError:
            return "unknown"
        if version not in self.oracle.seen[group]:
            self.oracle.fail(KEPT, f"version {version} of {group} was acknowledged, and not stored")
        return "done"

    async def run(self):
        size = self.size
        first, second = await self.start("first"), await self.start("second")
        await self.apply(
            second, "ours", "1", size.objects if self.deletes else size.objects * 2 // 3
        )
        scheduling = second.run(second.schedule())
        second.run(self._tend_etcd())
        call = (
            self._delete_all(first)
            if self.deletes
            else self.apply(first, "ours", "2", size.objects)
        )
        self.call = first.run(call)
        first.link.carry = self._carrier(first)
        await asyncio.wait([asyncio.create_task(self._struck.wait())], timeout=60)
        if not self._struck.is_set():
            raise Violation(KEPT, f"the apply has no write number {self.point}")
        # At times nobody else writes, since any write also fences a batch that was given up.
        users = [self._rival(), self._delete()] if self.random.random() < 0.7 else []
        others = self._back_up(), self.start("newcomer"), *users
        await asyncio.wait([self.call, *map(second.run, others)], timeout=60)
        scheduling.cancel()
        outcome = "no answer" if self.call.cancelled() else self.call.result()
        await asyncio.sleep(2 * _LONG_SECONDS)
        whole = "whole" if {"2", GONE} & set(self.oracle.seen["ours"]) else "absent"
        self.count(f"{'deletion' if self.deletes else 'apply'}: {outcome}, and {whole}", "user")
        await self._check_rest()

    def _carrier(self, hub):
        writes, link = iter(range(10**6)), hub.link

        async def carry(method, request):
            if next(writes) != self.point:
                return await link.deliver(method, request)
            self.count(f"fault: {self.fault}", f"write {self.point}")
            try:
                return await self._strike(hub, method, request)
            finally:
                self._struck.set()

        return carry

    async def _strike(self, hub, method, request):
        link, fault = hub.link, self.fault
        if "crash" in fault:
            hub.crash()
        if fault == "caller hangs up":
            self.call.cancel()
        if fault == "freeze":
            link.responsive.clear()
            asyncio.get_running_loop().call_later(_LONG_SECONDS, link.responsive.set)
        if fault == "crash, and the write comes late":
            self._struck.set()
            await asyncio.sleep(self.random.uniform(0, _LONG_SECONDS))
        if fault == "full before the write":
            self._fill()
        if fault != "crash before the write":
            during = fault in ("full during the write", "full, and crash")
            answer = await link.deliver(method, request, self._fill if during else lambda: None)
            if fault != "answer lost":
                return answer
        raise timed_out()

    def _fill(self):
        """Until an operator deletes what has filled it."""
        server = self.server
        server.weights[_BALLAST] = _QUOTA
        server.write({_BALLAST: fmt.encode({})})
        server.write({b"/another-program": b"1"})
        asyncio.get_running_loop().call_later(_LONG_SECONDS, server.write, {_BALLAST: None})

    async def _tend_etcd(self):
        etcd = Link(self.server, self.delay).client(CLOCK)

        def compactable(latest):
            hubs = (hub for hub in self.hubs.values() if not hub.link.dead)
            return min(hub.store.etcd.compactable(latest) for hub in hubs)

        await maintain_own_etcd(
            SimpleNamespace(call=etcd.call, compactable=compactable), _QUOTA, CLOCK
        )

    async def _back_up(self):
        chunks = []

        async def write(response):
            chunks.append(response.chunk)

        with suppress(errors.ExpiredError):
            backups = Backups(self.hubs["second"].store.etcd, _CIPHER, CLOCK)
            await backups.Backup(None, SimpleNamespace(write=write))
            records = unpack(b"".join(chunks).splitlines(keepends=True), _CIPHER)
            values = (v for key, v in records.items() if key.startswith(fmt.key(fmt.OBJECTS)))
            self.oracle.check("a backup", [fmt.decode(value)["object"] for value in values])

    async def _rival(self):
        """Another user's apply, small or large, and at times of the same objects."""
        await self.pause()
        group, count = self.random.choice(
            (("theirs", 1), ("theirs", self.size.operations), ("ours", self.size.objects))
        )
        await self.apply(self.hubs["second"], group, "3", count)

    async def _delete(self):
        """It works in a full etcd too, whatever state the apply is in."""
        hub = self.hubs["second"]
        name = f"ours-{self.random.randrange(2, 10)}"
        await self.pause()
        self.oracle.deleted.add(name)
        await hub.store.cache.sync()
        try:
            stored, _ = await hub.writer.delete(CONFIG_MAP, ("default", name))
        except errors.NotFoundError:
            if GONE in self.oracle.seen["ours"]:
                return
            raise
        self.count(f"user: delete{' while full' * self.server.alarm}", "user")
        left = self.oracle.listers.objects[CONFIG_MAP].get(stored.name)
        if left and left.uid == stored.uid:
            self.oracle.fail(KEPT, f"{name} was deleted, and is still there")

    async def _check_rest(self):
        oracle, server = self.oracle, self.server
        for group, version in self.refused:
            if version in oracle.seen[group]:
                oracle.fail(KEPT, f"version {version} of {group} was refused, and yet stored")
        for section in (fmt.BATCHES, fmt.STAGED):
            prefix = fmt.key(section).encode()
            if left := [key for key, _, _ in server.span(prefix + b"/", prefix + b"0")]:
                oracle.fail(CLEARED, f"{len(left)} keys are left, such as {left[0]}")
        if await self.apply(self.hubs["second"], "last", "4", 1) != "done":
            oracle.fail(CLEARED, "the store takes no more writes")
        for hub in (hub for hub in self.hubs.values() if not hub.link.dead):
            await hub.store.cache.sync()
            if _by_name(hub.store.listers) != _by_name(oracle.listers):
                oracle.fail(KEPT, f"{hub.name} shows other objects than the store has")


def _by_name(listers):
    return {obj["metadata"]["name"]: obj for obj in shown(listers)}


def simulate(seed, size=SMALL):
    """The seed picks the fault and its place, so that a run of seeds has every pair.

    Such runs take turns at applying and at deleting.
    """
    world, error = World(seed, size), None
    logging.disable(logging.ERROR)
    with (
        acting_as(ADMIN),
        mock.patch.object(client, "MAX_OPERATIONS", size.operations),
        asyncio.Runner(loop_factory=VirtualLoop) as runner,
    ):
        try:
            runner.run(asyncio.wait_for(world.run(), _MOST_SECONDS))
        except Exception as caught:
            error = caught
    logging.disable(logging.NOTSET)
    error = world.oracle.violation or next(iter(world.errors), error)
    return Result(seed, world.tally, world.trace, error, "APPLY")


def every_fault(size=SMALL):
    return range(len(FAULTS) * size.writes)
