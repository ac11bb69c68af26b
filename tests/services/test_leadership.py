"""Terms, fences and clocks, in this process against a real etcd."""

import asyncio
import time

import pytest
from aetcd import rpc

from hyperfed import manifests
from hyperfed_services.api.changes import bare_cluster, change_for
from hyperfed_services.controllers.controller import Controller
from hyperfed_services.store import format as fmt
from hyperfed_services.store.etcd import Etcd, EtcdSettings, Txn
from hyperfed_services.store.leadership import DeposedError, Leadership, leader_key
from hyperfed_services.store.mirror import Mirror
from tests.services.roaming import quorum  # noqa: F401
from tests.support import eventually

KEY = fmt.key(fmt.SUMMARIES, "west")


@pytest.fixture
async def mirror(quorum):  # noqa: F811
    quorum.empty()
    tls = quorum.client_tls
    endpoints = tuple(f"https://{member.address}" for member in quorum.members)
    mirror = Mirror(Etcd(EtcdSettings(endpoints, tls.ca, tls.cert, tls.key)))
    await mirror.load()
    following = asyncio.create_task(mirror.follow())
    yield mirror
    following.cancel()
    await mirror.etcd.close()


async def elected(mirror, identity):
    leadership = Leadership(mirror, fmt.CONTROLLER, identity, "127.0.0.1:1")
    return await leadership.acquire(inherit=True) and leadership


async def end_lease(mirror):
    request = rpc.RangeRequest(key=leader_key(fmt.CONTROLLER).encode())
    await mirror.etcd.revoke((await mirror.etcd.call("kv", "Range", request)).kvs[0].lease)


async def test_a_deposed_leader_cannot_write_even_after_its_successor_has_gone(mirror):
    first = await elected(mirror, "a")
    assert not await elected(mirror, "b")
    await end_lease(mirror)
    await (await elected(mirror, "b")).resign()
    with pytest.raises(DeposedError):
        await first.commit(Txn({KEY: fmt.encode({})}))
    assert not first.certain
    assert (await mirror.etcd.get(KEY)).value is None


async def test_a_term_outlasts_a_lapse_that_nobody_used(mirror):
    leadership, txn = await elected(mirror, "a"), Txn({KEY: fmt.encode({})})
    await end_lease(mirror)
    assert not await leadership.commit(txn)
    assert await leadership.commit(txn)
    assert not await elected(mirror, "b")


async def test_time_out_of_touch_renews_no_lease_and_counts_against_no_cluster(mirror):
    stored = change_for(manifests.check(bare_cluster("west"))[0], mirror, time.time()).new
    await mirror.commit(Txn({fmt.object_key(stored.kind, stored.name): stored.encoded()}))
    leadership = await elected(mirror, "a")
    controller = Controller(mirror, leadership, 600)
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
