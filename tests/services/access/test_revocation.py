"""Tests what ends with a token, and what a restore doesn't bring back."""

import asyncio
import shutil
from dataclasses import replace

import pytest

from hyperfed import AuthError, Client, ConflictError
from hyperfed.config import ClientConfig
from hyperfed.transport import JoinToken
from hyperfed.v1.gateway_pb2 import JoinRequest
from hyperfed_services.access.key_folder import replace_admin_token
from hyperfed_services.access.roles import ADMIN
from hyperfed_services.access.tokens import Grant, Tokens, account_name
from hyperfed_services.maintenance.restore_plan import held_tokens
from hyperfed_services.runtime.clock import SYSTEM_CLOCK
from hyperfed_services.store import format as fmt
from hyperfed_services.store.etcd import Txn
from tests.services.access.callers import new_token
from tests.services.agents import ScriptedAgent, join
from tests.services.objects import config_map, job
from tests.services.roaming import hyperfed, quorum  # noqa: F401
from tests.services.store.test_leadership import store  # noqa: F401
from tests.support import until

# ruff: noqa: F811

EVERYTHING = {"*": "admin"}


def joining(invitation):
    return JoinRequest(secret=JoinToken.decode(invitation.token).secret, nonce="mine")


def active(tokens):
    return [grant.name for grant in tokens.managed_by(ADMIN) if not grant.lapse(SYSTEM_CLOCK.now())]


async def make(tokens, maker, name, roles=EVERYTHING, account=""):
    grant, _ = await tokens.create(maker, name, roles, None, account)
    return grant.caller


def test_revoking_ends_what_was_made_with_the_token_and_says_which(hub, client, login):
    first, other = new_token(hub, EVERYTHING), new_token(hub, EVERYTHING)
    second = login(hub, first.secret).create_token("second", EVERYTHING)
    third = login(hub, second.secret).create_token("third", {"default": "viewer"})
    unused = login(hub, second.secret).create_join_token("south")
    spared = login(hub, other.secret).create_join_token("north")
    client.apply(config_map())
    events = login(hub, third.secret).watch("cm")
    next(events)

    ended = client.revoke_token(first.name)

    assert (ended.tokens, ended.joins) == (["second", "third"], ["south"])
    for call in (login(hub, second.secret).whoami, events.__next__):
        with pytest.raises(AuthError, match="was revoked"):
            call()
    assert "made this join token has ended" in hub.refusal("Join", joining(unused), "").details()
    assert hub.call("Join", joining(spared), "").cluster == "north"
    assert client.revoke_token(first.name).tokens == []


def test_a_join_token_expires_with_its_maker(hub, login):
    maker = new_token(hub, EVERYTHING, ttl=60)
    invitation = login(hub, maker.secret).create_join_token("south", ttl=3600)
    assert invitation.expires_at == maker.expires_at


async def test_a_family_of_any_size_ends_even_while_it_grows(store):
    tokens = Tokens(store, SYSTEM_CLOCK)
    root = await make(tokens, ADMIN, "root")
    await make(tokens, ADMIN, "unrelated")
    children = await asyncio.gather(*(make(tokens, root, f"child-{n}") for n in range(130)))

    async def breed(maker):
        with pytest.raises(AuthError):  # noqa: PT012
            while True:
                maker = await make(tokens, maker, f"{maker.name[6:]}x")

    ended, _ = await asyncio.gather(tokens.revoke(ADMIN, "root"), breed(children[-1]))
    assert active(tokens) == ["unrelated"]
    assert len(ended.tokens) == len(tokens.managed_by(ADMIN)) - 2


async def test_a_service_account_loses_what_it_made_with_the_revoked_grant(store):
    tokens = Tokens(store, SYSTEM_CLOCK)
    for team in ("a", "b"):
        await make(tokens, ADMIN, f"grant-{team}", {team: "admin"}, "ci/runner")
    account = tokens.account(account_name("ci/runner"))
    for team in ("a", "b"):
        await make(tokens, account, f"made-{team}", {team: "viewer"})
    assert (await tokens.revoke(ADMIN, "grant-a")).tokens == ["made-a"]
    assert active(tokens) == ["grant-b", "made-b"]


async def test_a_token_is_not_the_child_of_its_makers_later_namesake(store):
    tokens, old = Tokens(store, SYSTEM_CLOCK), Grant("old", EVERYTHING, "token:lead", 1, 0)
    await store.commit(Txn({fmt.key(fmt.TOKENS, "old"): old.encoded()}))
    await make(tokens, ADMIN, "lead")
    assert (await tokens.revoke(ADMIN, "lead")).tokens == []


async def test_a_restored_token_works_once_it_is_confirmed(store):
    tokens, alive = (
        Tokens(store, SYSTEM_CLOCK),
        Grant("alive", EVERYTHING, "admin", 1, 0, 0, "ci/runner"),
    )
    backup = {
        fmt.key(fmt.TOKENS, grant.name): grant.encoded()
        for grant in (alive, replace(alive, name="dead", revoked_at=2))
    }
    await store.commit(Txn(held_tokens(backup, 3)))
    with pytest.raises(AuthError, match="token confirm alive"):
        tokens.account(account_name("ci/runner"))
    with pytest.raises(ConflictError, match="is taken"):
        await make(tokens, ADMIN, "alive")
    with pytest.raises(ConflictError, match="was revoked"):
        await tokens.confirm(ADMIN, "dead")
    await tokens.confirm(ADMIN, "alive")
    assert active(tokens) == ["alive"]


def test_replacing_the_admin_token_ends_the_old_one_with_its_watches_and_joins(own_hub, login):
    hub = own_hub()
    kept, unused = new_token(hub, EVERYTHING), hub.client.create_join_token("south")
    hub.client.apply(config_map())
    events = hub.client.watch("cm")
    next(events)

    new = replace_admin_token(hub.folder / "pki")

    until(lambda: ClientConfig.load(hub.config_path).token == new)
    for call in (hub.client.whoami, events.__next__):
        with pytest.raises(AuthError, match="was replaced"):
            call()
    assert "has ended" in hub.refusal("Join", joining(unused), "").details()
    assert login(hub, new).whoami().name == "admin"
    assert login(hub, kept.secret).whoami().roles == EVERYTHING


@pytest.mark.long
def test_a_restore_into_an_empty_store_revives_nothing(own_hub, login, tmp_path):
    def command(*words):
        done = hyperfed(*words, "--config", hub.config_path)
        assert done.returncode == 0, done.stderr
        return done.stdout

    hub, file = own_hub(), tmp_path / "backup"
    leaked, old_keys = hub.config.token, shutil.copytree(hub.folder / "pki", tmp_path / "old-keys")
    command("pki", "rotate-admin-token", hub.folder / "pki")
    until(lambda: "the admin token was replaced" in hub.log)
    hub.start()
    kept, revoked = new_token(hub, EVERYTHING), new_token(hub, EVERYTHING)
    credentials = {name: join(hub, name) for name in ("removed", "west")}
    spent = hub.client.create_join_token("south")
    hub.client.backup(file)
    hub.call("Join", joining(spent), "")
    hub.client.revoke_token(revoked.name)
    hub.client.remove_cluster("removed")
    hub.stop()
    shutil.rmtree(hub.folder)
    shutil.copytree(old_keys, hub.folder / "pki")

    assert "token confirm" in hyperfed("restore", file, "--data-dir", hub.folder).stderr

    assert hub.start().config.token == leaked
    with pytest.raises(AuthError, match="was replaced"):
        hub.client.whoami()
    command("pki", "rotate-admin-token", hub.folder / "pki")
    until(lambda: "the admin token was replaced" in hub.log)
    hub.config = ClientConfig.load(hub.config_path)
    hub.client.close()
    hub.client = Client(hub.config)
    for token in (kept, revoked):
        with pytest.raises(AuthError, match="is held"):
            login(hub, token.secret).whoami()
    assert "unknown, used or expired" in hub.refusal("Join", joining(spent), "").details()
    command("token", "revoke", revoked.name)
    assert command("token", "confirm", "--all") == f"token/{kept.name} confirmed\n"
    mine = login(hub, kept.secret)

    agents = [ScriptedAgent(hub, n, credential=c).connect().ready() for n, c in credentials.items()]
    [llm] = mine.apply(job())
    reasons = until(lambda: (waiting := mine.get(llm).status.waiting) and waiting.reasons)
    assert {reason.cluster for reason in reasons if "unconfirmed" in reason.message} >= {
        *credentials
    }
    assert "Ready,Unconfirmed" in command("get", "clusters")
    command("cluster", "confirm", "west")
    until(lambda: agents[1].running)
    assert not agents[0].manifests
    for agent in agents:
        agent.close()
