"""Tests the audit log and the rate limit."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
import orjson
import pytest

from hyperfed import AuthError, ConfigError, RateLimitedError
from hyperfed.transport import RETRY_TRAILER
from hyperfed.v1 import api_pb2
from hyperfed_services.access.audit import AuditLog
from hyperfed_services.access.limits import Limiter
from hyperfed_services.access.roles import acting, system_caller
from hyperfed_services.runtime.clock import SYSTEM_CLOCK
from hyperfed_services.server.main import run_hub
from hyperfed_services.settings import RATE_LIMIT, HubSettings
from hyperfed_services.store import format as fmt
from hyperfed_services.store.etcd import Result, Txn
from tests.services.access.callers import new_token
from tests.services.agents import join
from tests.services.hubs import Hub
from tests.services.objects import config_map, secret
from tests.services.stores import open_writer
from tests.virtual_clock import VirtualClock

_SHOWN = ("caller", "action", "outcome", "method", "kind", "namespace", "name", "cluster")


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    folder = tmp_path_factory.mktemp("strict")
    hub = Hub(folder, "--audit-log", folder / "audit.log", "--rate-limit", "10")
    hub.audit = folder / "audit.log"
    yield hub.start()
    hub.close()
    assert "Traceback" not in hub.log


@pytest.fixture
def clock():
    return VirtualClock()


def entries(path):
    return [orjson.loads(line) for line in path.read_bytes().splitlines()]


def lines(path):
    return [" ".join(filter(None, map(entry.get, _SHOWN))) for entry in entries(path)]


def test_each_change_and_refusal_is_recorded_and_nothing_else(strict, login, tmp_path):
    strict.audit.rename(tmp_path / "rotated")
    token = strict.client.create_token("ci", {"default": "submitter"})
    ci = login(strict, token.secret)
    ci.apply(secret(), dry_run=True)
    ci.apply(secret())
    ci.apply(secret())
    ci.patch("secret/login", patch={"stringData": {"password": "hunter3"}})
    ci.delete("secret/login")
    with pytest.raises(AuthError):
        ci.list("secret", namespace="other")
    credential = join(strict, "west")
    strict.client.backup(tmp_path / "backup")
    strict.client.revoke_token("ci")
    for client in (ci, login(strict, "mistyped")):
        with pytest.raises(AuthError):
            client.whoami()
    # Each change is announced, and then has its outcome.
    *found, _, _ = (line for line in lines(strict.audit) if "refused List" not in line)
    started = [line.replace(" started ", " done ") for line in found if " started " in line]
    assert sorted(started) == sorted(line for line in found if " done " in line)
    assert [line for line in lines(strict.audit) if " started " not in line] == [
        "admin create done CreateToken token ci",
        "token:ci create done Apply secret default login",
        "token:ci update done Patch secret default login",
        "token:ci delete done Delete secret default login",
        "token:ci call refused List secret other",
        "admin create done CreateJoinToken cluster west",
        "admin call done CreateJoinToken west",
        "agent call done Join west",
        "admin call done Backup",
        "admin revoke done RevokeToken token ci",
        "token:ci call refused WhoAmI",
        "anonymous call refused WhoAmI",
    ]
    first, *_, last = entries(strict.audit)
    assert first["roles"] == {"default": "submitter"}
    assert last["reason"] == "the token is not valid for this hub"
    assert "127.0.0.1" in first["peer"]
    text = strict.audit.read_text()
    assert not [word for word in ("hunter", "mistyped", token.secret, credential) if word in text]
    assert strict.audit.stat().st_mode & 0o077 == 0


def test_a_client_past_its_limit_is_refused_and_others_are_not(strict, login):
    greedy, other = (new_token(strict, {"default": "submitter"}) for _ in range(2))

    def refusal(_):
        return strict.refusal("Get", api_pb2.GetRequest(kind="cm", name="absent"), greedy.secret)

    with ThreadPoolExecutor(16) as pool:
        limited = [e for e in pool.map(refusal, range(100)) if e.code().name != "NOT_FOUND"]
    assert {error.code() for error in limited} == {grpc.StatusCode.RESOURCE_EXHAUSTED}
    assert len(limited) <= 80
    assert limited[0].details() == (
        f"token:{greedy.name} is over its limit of 10 calls a second; nothing was done"
    )
    assert 0 < int(dict(limited[0].trailing_metadata())[RETRY_TRAILER]) <= 101
    assert f"token:{greedy.name} call refused Get" in lines(strict.audit)
    request = api_pb2.GetRequest(kind="cm", name="absent")
    assert strict.refusal("Get", request, other.secret).code().name == "NOT_FOUND"

    # The SDK waits for its turn, also with a call that it otherwise never repeats.
    patient = login(strict, greedy.secret)
    unnamed = config_map() | {"metadata": {"generateName": "burst-"}}
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(patient.apply, [unnamed] * 6))
    assert len(strict.client.list("configmap")) == 6


@pytest.mark.long
def test_the_sdk_gives_up_at_once_if_its_turn_comes_after_the_timeout(own_hub, login):
    hub = own_hub("--rate-limit", "0.001")
    client = login(hub, hub.config.token)
    client.whoami()
    with pytest.raises(RateLimitedError) as caught:
        client.whoami()
    assert 900 < caught.value.retry_after <= 1000


async def test_the_limit_allows_a_burst_and_then_its_rate(clock):
    limiter = Limiter(8, clock)
    assert [limiter.delay("a") for _ in range(18)] == [0] * 16 + [0.125] * 2
    await clock.advance(1)
    assert [limiter.delay("a") for _ in range(9)] == [0] * 8 + [0.125]
    assert [Limiter(0, clock).delay(), limiter.delay("b")] == [0, 0]


async def test_the_default_limit_spares_a_bulk_submitter(clock):
    limiter = Limiter(RATE_LIMIT, clock)
    for _ in range(20):
        await clock.advance(1)
        # An apply, a get and a watch for each of 500 jobs.
        assert not any(limiter.delay() for _ in range(1500))


async def test_a_flood_of_refusals_is_counted(clock, tmp_path):
    acting.set(system_caller("test"))
    audit = AuditLog(tmp_path / "log", open_writer(None), clock)
    for _ in range(1000):
        audit.refusal(AuthError("no"), {})
    await clock.advance(1)
    audit.refusal(AuthError("no"), {})
    audit.close()
    written = entries(tmp_path / "log")
    assert len(written) <= 101
    assert len(written) + written[-1]["skipped"] == 1001


async def test_a_write_is_recorded_before_it_is_sent_and_with_what_came_of_it(tmp_path):
    acting.set(system_caller("test"))
    store, txn = open_writer(None), Txn({fmt.key(fmt.OBJECTS, "queue", "", "q"): None})
    audit = AuditLog(tmp_path / "log", store, SYSTEM_CLOCK)
    sent = asyncio.Event()

    async def write(answer):
        assert lines(tmp_path / "log")[-1] == "hub delete started queue q"
        sent.set()
        return await answer

    await store.audited(txn, write(asyncio.sleep(0, Result(False, 1))))
    sent.clear()
    hanging = asyncio.create_task(store.audited(txn, write(asyncio.Future())))
    await sent.wait()
    hanging.cancel()
    await asyncio.wait([hanging])
    audit.close()
    written = entries(tmp_path / "log")
    assert [entry["outcome"] for entry in written] == ["started", "failed", "started", "unknown"]
    ids = [entry["write"] for entry in written]
    assert ids[0] == ids[1] != ids[2] == ids[3]


async def test_the_end_of_an_admin_token_is_recorded_without_its_digest(tmp_path):
    acting.set(system_caller("test"))
    store, txn = open_writer(None), Txn({fmt.key(fmt.RETIRED, "d" * 64): fmt.encode({})})
    audit = AuditLog(tmp_path / "log", store, SYSTEM_CLOCK)
    await store.audited(txn, asyncio.sleep(0, Result(True, 1)))
    audit.close()
    assert lines(tmp_path / "log") == [f"hub revoke {o} admin-token" for o in ("started", "done")]
    assert "d" * 64 not in (tmp_path / "log").read_text()


async def test_a_log_that_cant_be_written_goes_to_the_hubs_own(tmp_path, caplog):
    acting.set(system_caller("test"))
    path = tmp_path / "folder" / "log"
    with pytest.raises(ConfigError, match="can't write the audit log"):
        AuditLog(path, open_writer(None), SYSTEM_CLOCK)
    path.parent.mkdir()
    audit = AuditLog(path, open_writer(None), SYSTEM_CLOCK)
    path.unlink()
    path.parent.rmdir()
    audit.record("create", "done", {"name": "unlogged"})
    audit.record("create", "done", {"name": "next"})
    path.parent.mkdir()
    audit.record("create", "done", {"name": "logged"})
    audit.close()
    assert ["unlogged" in message for message in caplog.messages] == [True, False]
    assert lines(path) == ["hub create done logged"]


@pytest.mark.parametrize("rate", [-1, float("nan"), float("inf")])
async def test_a_senseless_limit_is_refused(tmp_path, rate):
    with pytest.raises(ConfigError, match="--rate-limit"):
        await run_hub(replace(HubSettings(tmp_path, "127.0.0.1:0"), rate_limit=rate))
