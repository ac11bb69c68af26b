"""Runs whole hubs in the test's process, in virtual time, on the simulation's model of etcd."""

import itertools
from contextlib import asynccontextmanager
from unittest.mock import patch

from aetcd import rpc

from hyperfed import manifests
from hyperfed_services.controllers import decision_thread
from hyperfed_services.server.main import start_hub
from hyperfed_services.server.services import SERVICES
from hyperfed_services.settings import HubSettings
from hyperfed_services.store.etcd import MAX_OPERATIONS
from tests.simulation.applies.etcd import Link, Server
from tests.virtual_clock import VirtualClock


class _LeasingServer(Server):
    """Adds leases, which run out by the virtual clock."""

    def __init__(self, clock):
        super().__init__(MAX_OPERATIONS, 1 << 30)
        self._clock, self._ids = clock, itertools.count(1)
        self._leases, self._lease_of = {}, {}

    def _start_lease(self, id_, seconds):
        self._leases[id_] = seconds, self._clock.call_later(seconds, lambda: self._expire(id_))

    def _expire(self, id_):
        self._leases.pop(id_)[1].cancel()
        self.write({key: None for key, lease in self._lease_of.items() if lease == id_})

    def LeaseGrant(self, request):
        self._start_lease(id_ := next(self._ids), request.TTL)
        return rpc.LeaseGrantResponse(ID=id_)

    def LeaseRevoke(self, request):
        self._expire(request.ID)

    def LeaseKeepAlive(self, request):
        if request.ID not in self._leases:
            return rpc.LeaseKeepAliveResponse(TTL=0)
        seconds, timer = self._leases[request.ID]
        timer.cancel()
        self._start_lease(request.ID, seconds)
        return rpc.LeaseKeepAliveResponse(TTL=seconds)

    def Txn(self, request):
        response = super().Txn(request)
        for put in (op.request_put for op in request.success if response.succeeded):
            self._lease_of[put.key] = put.lease
        return response


class _Replies:
    def __init__(self, reply):
        self._reply = reply

    async def __aiter__(self):
        yield await self._reply

    def cancel(self):
        pass


class _LeasingLink(Link):
    def client(self, clock):
        etcd = super().client(clock)
        etcd._endpoints[0].lease = self
        return etcd

    def LeaseKeepAlive(self, requests, timeout):
        return _Replies(self._call("LeaseKeepAlive", next(requests)))


class VirtualHubs:
    """Set `links[name].dead` to cut a hub off from etcd."""

    def __init__(self, folder):
        self.clock, self.links, self._folder = VirtualClock(), {}, folder
        self._server = _LeasingServer(self.clock)

    @asynccontextmanager
    async def start(self, name="hub", specs=SERVICES, **options):
        link = self.links[name] = _LeasingLink(self._server, lambda: 0)
        (folder := self._folder / name).mkdir(exist_ok=True)
        settings = HubSettings(folder, "127.0.0.1:0", pki_dir=self._folder / "pki", **options)
        # The loop waits for each decision in place, so that no virtual time passes during one.
        with patch.object(decision_thread, "BLOCK_SECONDS", 60):
            async with start_hub(settings, link.client(self.clock), self.clock, specs) as hub:
                yield hub


async def apply(hub, *objects):
    changes = await hub.objects.apply([manifests.check(obj)[0] for obj in objects])
    return [change.new for change in changes]
