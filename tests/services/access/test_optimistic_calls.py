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
from hyperfed_services.settings import HubSettings
from hyperfed_services.store import format as fmt
from hyperfed_services.store.etcd import Txn
from hyperfed_services.store.mirror import Mirror
from tests.services.objects import job
from tests.services.roaming import quorum  # noqa: F401
from tests.services.test_leadership import mirror  # noqa: F401


class Lagging(Mirror):
    """It hears of no write until somebody waits for one."""

    following = None
    syncs = 0

    async def reach(self, revision):
        if revision > self.revision and not self.following:
            self.following = asyncio.create_task(self.follow())
        await super().reach(revision)

    async def sync(self):
        self.syncs += 1
        await super().sync()


class Replicas:
    """`tokens` and `writer` are one replica's, and `apply` goes to another."""

    def __init__(self, store):
        self.store, self.lagging = store, Lagging(store.etcd)
        self.tokens, self.writer = Tokens(store), ObjectWriter(store, None)

    async def apply(self, obj):
        serve = await self.guard.admit(
            "/hyperfed.v1.ApiService/Apply", self.token, self.api.Apply, False
        )
        response = await serve(ApplyRequest(objects=[orjson.dumps(obj)]), None)
        return response.results[0].effect


@pytest.fixture
async def both(mirror, tmp_path):  # noqa: F811
    both = Replicas(mirror)
    _, both.token = await both.tokens.create(ADMIN, "ml", {"default": "submitter"}, None, "")
    await (lagging := both.lagging).load()
    views = Views(lagging, LeaderClient(lagging, LeaderService(lagging), None, ""))
    both.api = Api(lagging, ObjectWriter(lagging, None), views, None, "")
    async with access_control(HubSettings(tmp_path), Keys(tmp_path), lagging) as access:
        both.guard = access.guard
        yield both
    if lagging.following:
        lagging.following.cancel()


async def test_a_new_job_needs_no_read(both):
    assert await both.apply(job("llm")) == EFFECT_CREATED
    assert (both.lagging.syncs, len(both.lagging.workloads)) == (0, 1)


async def test_a_token_that_another_replica_revoked_adds_nothing(both):
    await both.tokens.revoke(ADMIN, "ml")
    with pytest.raises(AuthError, match="revoked"):
        await both.apply(job("llm"))
    await both.store.sync()
    assert not both.store.workloads


async def test_a_job_that_another_replica_stored_is_not_stored_again(both):
    [first] = await both.writer.apply([manifests.check(job("llm"))[0]])
    assert await both.apply(job("llm")) == EFFECT_UNCHANGED
    assert list(both.lagging.workloads) == [first.new.uid]


async def test_a_job_that_another_replica_deleted_is_made_anew(both):
    [first] = await both.writer.apply([manifests.check(job("llm"))[0]])
    await both.lagging.load()
    await both.writer.delete(first.new.kind, first.new.name)
    assert await both.apply(job("llm")) == EFFECT_CREATED
    assert first.new.uid not in both.lagging.workloads


async def test_an_admin_token_that_was_just_replaced_applies_nothing(both, tmp_path):
    both.token = Keys(tmp_path).admin_token
    await both.store.commit(Txn({retired_key(both.token): fmt.encode({})}))
    with pytest.raises(AuthError, match="was replaced"):
        await both.apply(job())
