"""Tests terms, fences and clocks, in this process against a real etcd."""

import asyncio
import time

import pytest
from aetcd import rpc

from hyperfed import manifests
from hyperfed_services.api.changes import bare_cluster, change_for
from hyperfed_services.controllers.controller import Controller
from hyperfed_services.runtime.clock import SYSTEM_CLOCK
from hyperfed_services.store import format as fmt
from hyperfed_services.store.etcd import Etcd, EtcdSettings, Txn
from hyperfed_services.store.leadership import DeposedError, Leadership, leader_key
from tests.services.roaming import quorum  # noqa: F401
from tests.services.stores import open_writer
from tests.support import eventually

KEY = fmt.key(fmt.SUMMARIES, "west")


@pytest.fixture
async def store(quorum):  # noqa: F811
    quorum.empty()
    tls = quorum.client_tls
    endpoints = tuple(f"https://{member.address}" for member in quorum.members)
    store = open_writer(Etcd(EtcdSettings(endpoints, tls.ca, tls.cert, tls.key)))
    await store.cache.load()
    following = asyncio.create_task(store.cache.follow())
    yield store
    following.cancel()
    await store.etcd.close()


async def elected(store, identity):
    leadership = Leadership(store, fmt.CONTROLLER, identity, "127.0.0.1:1", SYSTEM_CLOCK)
    return await leadership.acquire(inherit=True) and leadership


async def end_lease(store):
    request = rpc.RangeRequest(key=leader_key(fmt.CONTROLLER).encode())
    await store.etcd.revoke((await store.etcd.call("kv", "Range", request)).kvs[0].lease)


async def test_a_deposed_leader_cannot_write_even_after_its_successor_has_gone(store):
    first = await elected(store, "a")
    assert not await elected(store, "b")
    await end_lease(store)
    await (await elected(store, "b")).resign()
    with pytest.raises(DeposedError):
        await first.commit(Txn({KEY: fmt.encode({})}))
    assert not first.certain
    assert (await store.etcd.get(KEY)).value is None


async def test_a_term_outlasts_a_lapse_that_nobody_used(store):
    leadership, txn = await elected(store, "a"), Txn({KEY: fmt.encode({})})
    await end_lease(store)
    assert not await leadership.commit(txn)
    assert await leadership.commit(txn)
    assert not await elected(store, "b")


async def test_time_out_of_touch_renews_no_lease_and_counts_against_no_cluster(store):
    stored = change_for(manifests.check(bare_cluster("west"))[0], store.listers, time.time()).new
    await store.commit(Txn({fmt.object_key(stored.kind, stored.name): stored.encoded()}))
    leadership = await elected(store, "a")
    controller = Controller(store.listers, leadership, 600, SYSTEM_CLOCK)
    assert controller.heartbeat("west")
    assert not controller.heartbeat("unknown")
    await eventually(lambda: not controller.heartbeat("west"))
    west = controller.state.members["west"]
    west.silent_since = 1.0

    keeping = asyncio.create_task(leadership.keep())
    await eventually(lambda: controller.heartbeat("west"))
    keeping.cancel()
    assert west.silent_since is None
    assert west.heard
