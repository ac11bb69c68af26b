"""What a released version stored opens whole."""

import base64
import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import grpc
import pytest
from aetcd import rpc

from hyperfed import Client
from hyperfed.errors import AuthError
from hyperfed.resources import Resource
from hyperfed.transport import JoinToken
from hyperfed_agent.connection import identity
from hyperfed_agent.journal.local import Journal
from hyperfed_services.runtime.processes import spawn
from hyperfed_services.store.cipher import is_encrypted, is_private
from hyperfed_services.store.local_etcd import LocalEtcd
from tests.e2e import command
from tests.e2e.builders import manifest
from tests.services.agents import ScriptedAgent
from tests.services.hubs import Hub
from tests.support import until

RELEASED = Path(__file__).parent / "a86b07d"
OBJECTS = json.loads((RELEASED / "objects.json").read_text())
TOKENS = json.loads((RELEASED / "tokens.json").read_text())
# The data ages, and the test mustn't.
_AGELESS = ("--retention", "0", "--credential-ttl", "3650d")


def _with_keys(folder):
    hub = Hub(folder, *_AGELESS)
    shutil.copytree(RELEASED / "pki", hub.folder / "pki")
    return hub


def _fill_etcd(folder):
    etcd = LocalEtcd(folder)
    tls = etcd.client_tls
    secret = grpc.ssl_channel_credentials(*(p.read_bytes() for p in (tls.ca, tls.key, tls.cert)))
    quick = [("grpc.initial_reconnect_backoff_ms", 100), ("grpc.max_reconnect_backoff_ms", 100)]
    with (
        spawn(etcd.command(), log=folder / "etcd.log") as process,
        grpc.secure_channel(etcd.endpoint.removeprefix("https://"), secret, quick) as channel,
    ):
        try:
            for key, value in json.loads((RELEASED / "store.json").read_text()).items():
                request = rpc.PutRequest(key=key.encode(), value=base64.b64decode(value))
                rpc.KVStub(channel).Put(request, timeout=60, wait_for_ready=True)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    with closing(_with_keys(tmp_path_factory.mktemp("upgraded"))) as hub:
        _fill_etcd(hub.folder / "etcd")
        yield hub.start()
        assert "Traceback" not in hub.log


@pytest.fixture(scope="module")
def restored(tmp_path_factory):
    with closing(_with_keys(tmp_path_factory.mktemp("restored"))) as hub:
        command.run("restore", RELEASED / "hub.backup", "--data-dir", hub.folder)
        yield hub.start()
        assert "Traceback" not in hub.log


@pytest.fixture(params=["upgraded", "restored"])
def hub(request):
    return request.getfixturevalue(request.param)


def _now(hub, obj):
    old = Resource.from_json(json.dumps(obj).encode())
    kind = "trainer.example.com" if old.kind == "Trainer" else old.type.key
    return old, hub.client.get(kind, old.name)


def _as_applied(obj):
    metadata = {k: v for k, v in obj["metadata"].items() if k != "resourceVersion"}
    return {k: v for k, v in obj.items() if k != "status"} | {"metadata": metadata}


def test_every_object_is_as_it_was_applied(upgraded):
    for obj in OBJECTS:
        assert _as_applied(_now(upgraded, obj)[1].to_dict()) == _as_applied(obj)


def test_every_object_is_restored_and_a_suspension_becomes_a_hold(restored):
    for obj in OBJECTS:
        old, new = _now(restored, obj)
        if old.name == "paused":
            assert (new.spec, new.status.phase) == (old.spec, "Suspended")
        elif old.kind == "Cluster":
            unconfirmed = obj | {"spec": obj["spec"] | {"unconfirmed": True}}
            assert _as_applied(new.to_dict()) == _as_applied(unconfirmed)
        else:
            assert _as_applied(new.to_dict()) == _as_applied(obj)


def test_every_workload_keeps_its_attempts_events_and_result(hub):
    for old, new in (_now(hub, obj) for obj in OBJECTS if obj["kind"] != "Cluster"):
        attempts = [[(c.name, c.cluster, c.attempt) for c in r.status.children] for r in (old, new)]
        assert attempts[0] == attempts[1]
        assert new.status.events[: len(old.status.events)] == old.status.events
        assert (new.status.conditions, new.status.steps) == (
            old.status.conditions,
            old.status.steps,
        )


def test_the_last_lines_of_a_failure_are_kept(hub):
    with closing(hub.client.logs("batchjob", "broken")) as lines:
        assert "loss is NaN" in (line.text for line in lines)


def test_an_agents_credential_works_and_it_gets_the_secrets(hub):
    saved = identity.load(RELEASED / "west")
    assert saved.ca_pem == hub.config.ca_pem
    with closing(ScriptedAgent(hub, "west", nodes=0, credential=saved.credential)) as west:
        west.connect().sync()
        password = until(lambda: west.dependencies.get("registry"))["data"]["password"]
    assert base64.b64decode(password) == b"first-key-password"


def test_a_long_secret_of_the_second_key_has_its_value(hub):
    large = manifest("v1", "Secret", "large", stringData={"certificate": "0123456789abcdef" * 800})
    [result] = hub.client.apply_detailed(large)
    assert result.effect == "unchanged"


def test_a_credential_that_does_not_expire_works(upgraded):
    credential = TOKENS["eastWithoutExpiry"]
    with closing(ScriptedAgent(upgraded, "east", nodes=0, credential=credential)) as east:
        assert east.connect().ready().echoes


def test_tokens_keep_their_roles(upgraded):
    def roles(token):
        with Client(replace(upgraded.config, token=token)) as client:
            return client.whoami().roles

    tokens = dict(TOKENS["clients"])
    with pytest.raises(AuthError, match="revoked"):
        roles(tokens.pop("revoked"))
    assert {name: roles(token) for name, token in tokens.items()} == {
        "operator": {"*": "admin"},
        "alice": {"default": "submitter"},
        "viewer": {"vision": "viewer"},
        "made-by-operator": {"default": "viewer"},
    }
    assert roles((RELEASED / "pki" / "admin.token").read_text()) == {"*": "admin"}


def test_a_backups_tokens_are_all_there(restored):
    assert {token.name for token in restored.client.tokens()} >= TOKENS["clients"].keys() - {
        "revoked"
    }


def test_a_join_token_can_be_read():
    assert JoinToken.decode(TOKENS["join"]).ca_pem == (RELEASED / "pki" / "ca.crt").read_text()


@pytest.mark.parametrize("cluster", ["east", "west"])
def test_a_journal_keeps_every_field(cluster, tmp_path):
    path = shutil.copy(RELEASED / cluster / "journal.db", tmp_path)
    with closing(sqlite3.connect(path)) as db:
        rows = {tuple(key): json.loads(text) for *key, text in db.execute("SELECT * FROM attempts")}
    with closing(Journal(Path(path))) as journal:
        records = journal.load()
    assert len(rows) == 7
    assert records.keys() == rows.keys()
    for key, fields in rows.items():
        assert json.loads(json.dumps({f: getattr(records[key], f) for f in fields})) == fields


def test_what_was_stored_plain_gets_encrypted(hub):
    def plain():
        found = hub.on_etcd("Range", rpc.RangeRequest(key=b"/", range_end=b"0")).kvs
        return [
            kv.key for kv in found if is_private(kv.key.decode()) and not is_encrypted(kv.value)
        ]

    until(lambda: "all Secrets are encrypted" in hub.log)
    assert "rewrote 0" not in hub.log
    assert plain() == []
