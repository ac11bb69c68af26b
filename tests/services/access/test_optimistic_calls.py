"""An apply that skips the read of etcd's revision is still judged by the store as it is."""

import asyncio

import orjson
import pytest

from hyperfed import AuthError, manifests
from hyperfed.v1.api_pb2 import EFFECT_CREATED, EFFECT_UNCHANGED, ApplyRequest
from hyperfed_services.access.credentials import Keys, retired_key
from hyperfed_services.access.roles import ADMIN
from hyperfed_services.access.setup import access_control
from hyperfed_services.access.tokens import Tokens
from hyperfed_services.api.service import Api
from hyperfed_services.api.views import Views
from hyperfed_services.api.writer import ObjectWriter
from hyperfed_services.election.client import LeaderClient
from hyperfed_services.election.leader_service import LeaderService
from hyperfed_services.runtime.clock import SYSTEM_CLOCK
from hyperfed_services.settings import HubSettings
from hyperfed_services.store import format as fmt
from hyperfed_services.store.etcd import Txn
from hyperfed_services.store.watch_cache import WatchCache
from hyperfed_services.store.writer import StoreWriter
from tests.services.objects import job
from tests.services.roaming import quorum  # noqa: F401
from tests.services.store.test_leadership import store  # noqa: F401


class Lagging(WatchCache):
    """It hears of no write until somebody waits for one."""

    following = None
    syncs = 0

    async def reach(self, revision):
        if revision > self.listers.revision and not self.following:
            self.following = asyncio.create_task(self.follow())
        await super().reach(revision)

    async def sync(self):
        self.syncs += 1
        await super().sync()


class Replicas:
    """`tokens` and `writer` are one replica's, and `apply` goes to another."""

    def __init__(self, store):  # noqa: F811
        self.store, self.lagging = store, Lagging(store.etcd, SYSTEM_CLOCK)
        self.tokens, self.writer = (
            Tokens(store, SYSTEM_CLOCK),
            ObjectWriter(store, None, SYSTEM_CLOCK),
        )

    async def apply(self, obj):
        serve = await self.guard.admit(
            "/hyperfed.v1.ApiService/Apply", self.token, self.api.Apply, False
        )
        response = await serve(ApplyRequest(objects=[orjson.dumps(obj)]), None)
        return response.results[0].effect


@pytest.fixture
async def both(store, tmp_path):  # noqa: F811
    both = Replicas(store)
    _, both.token = await both.tokens.create(ADMIN, "ml", {"default": "submitter"}, None, "")
    await (lagging := both.lagging).load()
    clock, writer = SYSTEM_CLOCK, StoreWriter(store.etcd, lagging, SYSTEM_CLOCK)
    leaders = LeaderClient(lagging.listers, LeaderService(lagging, clock), None, "", clock)
    views = Views(lagging.listers, leaders, clock)
    both.api = Api(lagging, ObjectWriter(writer, None, clock), views, None, "", clock)
    async with access_control(HubSettings(tmp_path), Keys(tmp_path), writer, clock) as access:
        both.guard = access.guard
        yield both
    if lagging.following:
        lagging.following.cancel()


async def test_a_new_job_needs_no_read(both):
    assert await both.apply(job("llm")) == EFFECT_CREATED
    assert (both.lagging.syncs, len(both.lagging.listers.workloads)) == (0, 1)


async def test_a_token_that_another_replica_revoked_adds_nothing(both):
    await both.tokens.revoke(ADMIN, "ml")
    with pytest.raises(AuthError, match="revoked"):
        await both.apply(job("llm"))
    await both.store.cache.sync()
    assert not both.store.listers.workloads


async def test_a_job_that_another_replica_stored_is_not_stored_again(both):
    [first] = await both.writer.apply([manifests.check(job("llm"))[0]])
    assert await both.apply(job("llm")) == EFFECT_UNCHANGED
    assert list(both.lagging.listers.workloads) == [first.new.uid]


async def test_a_job_that_another_replica_deleted_is_made_anew(both):
    [first] = await both.writer.apply([manifests.check(job("llm"))[0]])
    await both.lagging.load()
    await both.writer.delete(first.new.kind, first.new.name)
    assert await both.apply(job("llm")) == EFFECT_CREATED
    assert first.new.uid not in both.lagging.listers.workloads


async def test_an_admin_token_that_was_just_replaced_applies_nothing(both, tmp_path):
    both.token = Keys(tmp_path).admin_token
    await both.store.commit(Txn({retired_key(both.token): fmt.encode({})}))
    with pytest.raises(AuthError, match="was replaced"):
        await both.apply(job())
