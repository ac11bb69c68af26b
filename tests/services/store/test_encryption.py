"""Tests what is encrypted in etcd and in backups, key rotation, and who reaches etcd."""

import asyncio
import base64
import logging
import os
import re
import time
import zlib
from contextlib import asynccontextmanager, suppress

import grpc
import orjson
import pytest
from aetcd import rpc

from hyperfed import ConfigError
from hyperfed.registry import OVERRIDE_POLICY
from hyperfed_services.access.key_folder import add_store_key, complete
from hyperfed_services.maintenance.archive import unpack
from hyperfed_services.maintenance.encryption import discard_unreadable, rewrite_records
from hyperfed_services.runtime.clock import SYSTEM_CLOCK
from hyperfed_services.store import format as fmt
from hyperfed_services.store.cipher import (
    KEYS_FILE,
    SECRETS,
    Cipher,
    is_encrypted,
    is_private,
    new_key_line,
)
from hyperfed_services.store.etcd import Etcd, EtcdSettings, Txn
from tests.sdk.manifests.builders import manifest
from tests.services.objects import config_map, job, names, secret
from tests.services.roaming import hubs, hyperfed, quorum, roamer  # noqa: F401
from tests.services.store.test_large_store import stored
from tests.services.stores import open_writer
from tests.support import eventually, until

# ruff: noqa: F811

LOGIN = f"{SECRETS}default/login"
PASSWORD = "hunter2-hunter2"
USES_LOGIN = {"imagePullSecrets": [{"name": "login"}]}


def shows_password(value):
    text = value if value.startswith(b"{") or is_encrypted(value) else zlib.decompress(value)
    return PASSWORD.encode() in text or base64.b64encode(PASSWORD.encode()) in text


@asynccontextmanager
async def connected(quorum):
    tls = quorum.client_tls
    etcd = Etcd(EtcdSettings((f"https://{quorum.members[0].address}",), tls.ca, tls.cert, tls.key))
    try:
        yield etcd
    finally:
        await etcd.close()


def password_at(agent):
    sent = until(lambda: agent.dependencies.get("login"))
    return sent.get("stringData", {}).get("password") or (
        base64.b64decode(sent["data"]["password"]).decode()
    )


def readable(value):
    """All that can be had from it without a key."""
    texts = [value]
    with suppress(zlib.error):
        texts.append(zlib.decompress(value))
    for word in re.findall(rb"[A-Za-z0-9+/]{8,}=*", texts[-1]):
        with suppress(ValueError):
            texts.append(readable(base64.b64decode(word)))
    return b" ".join(texts)


def test_a_secret_reaches_its_member_and_no_users_text_is_in_etcd_or_a_backup(
    hub, member, tmp_path
):
    west, marked = member("west"), job(pod=USES_LOGIN)
    [task] = marked["spec"]["replicatedJobs"][0]["templateSpec"]["tasks"]
    task["template"]["spec"]["containers"][0]["env"] = [{"name": "KEY", "value": "canary-env"}]
    overriders = {"annotationsOverrider": [{"operator": "add", "value": {"key": "canary-policy"}}]}
    policy = manifest(
        OVERRIDE_POLICY, "marks", spec={"overrideRules": [{"overriders": overriders}]}
    )
    hub.client.apply(secret(), config_map(value="canary-map"), policy, marked)
    until(lambda: west.running)
    assert password_at(west) == PASSWORD
    hub.client.backup(tmp_path / "backup")
    file = (tmp_path / "backup").read_bytes()
    found = hub.on_etcd("Range", rpc.RangeRequest(key=b"/", range_end=b"0")).kvs
    for text in (file, *(kv.value for kv in found)):
        assert not re.search(rb"canary|hunter2", readable(text))
    assert b"/hyperfed/" not in readable(file)
    saved = b" ".join(map(readable, unpack(file.splitlines(keepends=True), hub.cipher).values()))
    marks = {b"canary-env", b"canary-policy", b"canary-map", b"hunter2"}
    assert set(re.findall(rb"canary-[a-z]+|hunter2", saved)) == marks


def test_the_largest_secret_fits(client):
    client.apply(secret("large", base64.b64encode(os.urandom(585_000)).decode()))
    assert names(client.list("secret")) == ["large"]


def test_a_value_opens_only_whole_under_its_name_and_with_its_key(tmp_path):
    cipher = Cipher(tmp_path, b"root")
    value = cipher.encrypt(LOGIN, b"text")
    assert cipher.decrypt(LOGIN, value) == b"text"
    assert value != cipher.encrypt(LOGIN, b"text")
    for key, changed in [(LOGIN + "2", value), (LOGIN, value[:-1]), (LOGIN, value[:24])]:
        with pytest.raises(ConfigError, match="altered or damaged"):
            cipher.decrypt(key, changed)
    with pytest.raises(ConfigError, match="default/login is encrypted with the key"):
        Cipher(tmp_path, b"other").decrypt(LOGIN, value)


def test_a_reader_without_encryption_sees_a_newer_format(tmp_path):
    with pytest.raises(ConfigError, match="the store has format 2"):
        fmt.decode(Cipher(tmp_path, b"root").encrypt(LOGIN, fmt.encode({})))


def test_a_key_encrypts_from_its_time_on_and_is_found_by_a_replica(tmp_path):
    writer, replica = Cipher(tmp_path, b"root"), Cipher(tmp_path, b"root")
    first, later = writer.encrypt(LOGIN, b"text"), new_key_line(time.time() + 3600)
    (tmp_path / KEYS_FILE).write_text(later)
    writer.reload()
    assert writer.is_current(first)
    (tmp_path / KEYS_FILE).write_text(f"# Ours.\n{new_key_line(0)}\n{later}")
    writer.reload()
    assert not writer.is_current(first)
    assert replica.decrypt(LOGIN, writer.encrypt(LOGIN, b"text")) == b"text"
    assert writer.decrypt(LOGIN, first) == b"text"


@pytest.mark.parametrize(
    "line",
    ["nonsense", new_key_line(0)[:-9], new_key_line(0).replace("Z ", " ", 1), "\xff é"],
    ids=["nonsense", "short key", "no time zone", "not ascii"],
)
def test_a_faulty_keys_file_is_named_and_not_quoted(tmp_path, line):
    (tmp_path / KEYS_FILE).write_text(new_key_line(0) + line)
    with pytest.raises(ConfigError, match=r"line 2 of .*store\.keys") as caught:
        Cipher(tmp_path, b"root")
    assert line.split()[-1] not in str(caught.value)


def test_an_emptied_keys_file_is_refused(tmp_path):
    (tmp_path / KEYS_FILE).touch()
    with pytest.raises(ConfigError, match="holds no key"):
        Cipher(tmp_path, b"root")


@pytest.mark.long
def test_plain_secrets_are_encrypted_rotated_and_made_plain_again(hubs, roamer):
    def stored():
        return hubs.etcd.contents()[LOGIN][0]

    old, keys = hubs.add("--plain-secrets").start(), hubs.folder / "pki" / KEYS_FILE
    [before] = old.client.apply(secret())
    assert shows_password(stored())
    old.kill()

    first, second = hubs.start(2)
    encrypted = until(lambda: is_encrypted(stored()) and stored())
    assert second.client.get("secret", "login").metadata.uid == before.metadata.uid

    add_store_key(keys.parent, 0)
    until(lambda: stored() != encrypted)
    retired = keys.read_text()
    add_store_key(keys.parent, 0)
    until(lambda: hubs.keys.cipher().is_current(stored()))
    kept = keys.read_text().removeprefix(retired)
    keys.write_text("a slip")
    until(lambda: "going on with the keys from before" in first.log)
    keys.write_text(kept)
    first.kill()
    second.kill()

    back = hubs.add("--plain-secrets").start()
    until(lambda: shows_password(stored()))
    west = roamer(back, "west").connect().ready()
    back.client.apply(job(pod=USES_LOGIN))
    assert password_at(west) == PASSWORD


def kinds_in(etcd):
    objects = [key for key in etcd.contents() if key.startswith(fmt.key(fmt.OBJECTS))]
    return sorted(key.split("/")[3] for key in objects)


@pytest.mark.long
def test_a_backup_and_a_store_need_their_keys(hubs, roamer, tmp_path):
    hub, file = hubs.add().start(), tmp_path / "backup"
    hub.client.apply(secret(), config_map())
    hub.client.backup(file)
    hub.kill(15)
    complete(tmp_path / "other")
    before, restore = hubs.etcd.contents(), ["restore", file, "--force", *hubs.restore_flags()]
    for folder, words in [("none", "give --pki-dir the keys"), ("other", "encrypted with the key")]:
        refused = hyperfed(*restore, "--pki-dir", tmp_path / folder)
        assert (refused.returncode, words in refused.stderr) == (1, True), refused.stderr
    assert hubs.etcd.contents() == before
    assert hyperfed(*restore).returncode == 0

    before, stranger = hubs.etcd.contents(), hubs.add("--pki-dir", tmp_path / "other").launch()
    assert all(is_encrypted(value) for key, (value, _) in before.items() if is_private(key))
    assert stranger.process.wait(60) == 1
    assert "configmap/default/settings is encrypted with the key" in stranger.log
    assert hubs.etcd.contents() == before

    west = roamer(hub.start(), "west").connect().ready()
    hub.client.apply(job(pod=USES_LOGIN))
    assert password_at(west) == PASSWORD
    hub.kill(15)

    log = tmp_path / "audit.log"
    heir = hubs.add("--pki-dir", tmp_path / "other", "--replace-keys", "--audit-log", log).start()
    assert "deleted the Secret default/login" in heir.log
    assert kinds_in(hubs.etcd) == ["cluster"]
    lines = [orjson.loads(line) for line in log.read_bytes().splitlines()]
    assert [(line["action"], line.get("kind")) for line in lines if line["outcome"] == "done"] == [
        *(("delete", kind) for kind in ("secret", "configmap", "hyperjob")),
        ("restore", None),
    ]


@pytest.mark.parametrize(
    ("lost", "left"),
    [
        ("objects/secret/default/login", ["configmap", "hyperjob", "placement"]),
        ("placements/UID", ["configmap", "secret"]),
        ("objects/hyperjob/default/llm", ["configmap", "secret"]),
        ("objects/configmap/default/settings", ["secret"]),
    ],
)
async def test_no_job_is_kept_in_part_when_a_key_is_lost(quorum, tmp_path, lost, left):
    quorum.empty()
    quorum.put(fmt.key(fmt.PLACEMENTS, "UID"), fmt.encode({}))
    for new in map(stored, (secret(), config_map(), job())):
        quorum.put(fmt.object_key(new.kind, new.name), new.encoded())
    key = fmt.PREFIX + lost
    quorum.put(key, Cipher(tmp_path, b"lost").encrypt(key, fmt.encode({})))
    async with connected(quorum) as etcd:
        await discard_unreadable(open_writer(etcd), Cipher(tmp_path, b"root"))
    placements = ["placement"] * (fmt.key(fmt.PLACEMENTS, "UID") in quorum.contents())
    assert kinds_in(quorum) + placements == left


async def test_what_was_stored_plain_is_encrypted_and_then_left_alone(quorum, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    quorum.empty()
    async with connected(quorum) as etcd:
        sections = fmt.FAILURES, fmt.STATUSES, fmt.SUMMARIES
        for section in sections:
            writes = {fmt.key(section, str(n)): fmt.encode({"n": n}) for n in range(100)}
            await etcd.commit(Txn(writes))
        cipher = etcd.cipher = Cipher(tmp_path, b"root")
        before, _ = await etcd.read(fmt.PREFIX)
        for count in (200, 0):
            rewriting = asyncio.create_task(rewrite_records(etcd, cipher, SYSTEM_CLOCK))
            await eventually(lambda: f"rewrote {count}" in caplog.text)  # noqa: B023
            rewriting.cancel()
        after, _ = await etcd.read(fmt.PREFIX)
    assert [entry[:2] for entry in after] == [entry[:2] for entry in before]
    plain = {key.split("/")[2] for key, (v, _) in quorum.contents().items() if not is_encrypted(v)}
    assert plain == {fmt.SUMMARIES}


def test_the_hubs_own_etcd_takes_only_its_own_certificate(hub):
    flags = dict(word.partition("=")[::2] for word in hub.etcd.cmdline())
    address = flags["--listen-client-urls"].removeprefix("https://")
    ca = (hub.folder / "etcd" / "pki" / "ca.crt").read_bytes()
    public = [(hub.folder / "tls" / name).read_bytes() for name in ("hub.key", "hub.crt")]
    for pair in ([], public):
        credentials = grpc.ssl_channel_credentials(ca, *pair)
        with grpc.secure_channel(address, credentials) as channel, pytest.raises(grpc.RpcError):
            rpc.KVStub(channel).Range(rpc.RangeRequest(key=b"/"), timeout=5)
    assert hub.revision


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (("admin.token", "etcd-client.crt", "etcd-client.key"), "holds no PEM certificate"),
        (("etcd-ca.crt", "etcd-client.crt", "etcd-server.key"), "and its unencrypted key"),
    ],
)
def test_faulty_certificates_for_etcd_are_named(tmp_path, files, words):
    complete(tmp_path, ["etcd"])
    with pytest.raises(ConfigError, match=words):
        Etcd(EtcdSettings(("https://127.0.0.1:0",), *(tmp_path / name for name in files)))
