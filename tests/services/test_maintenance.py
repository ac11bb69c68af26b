"""Tests backups, a full etcd, retention and compaction, and giving up a cluster."""

import base64
import hashlib
import os
import re
import signal
import subprocess
from contextlib import suppress

import grpc
import orjson
import pytest
from aetcd import rpc

from hyperfed import errors
from hyperfed.v1 import api_pb2
from hyperfed_services.maintenance import archive
from hyperfed_services.maintenance.archive import Packer, unpack
from hyperfed_services.runtime.programs import find_programs
from hyperfed_services.store import format as fmt
from hyperfed_services.store.cipher import Cipher
from hyperfed_services.store.seal import RESTORING, SEAL
from tests.e2e.command import call
from tests.services.agents import join
from tests.services.objects import config_map, job, names, secret
from tests.services.replicas import Quorum, Replicas
from tests.services.roaming import hubs, hyperfed, quorum, roamer  # noqa: F401
from tests.support import until

# ruff: noqa: F811


def phase(hub, name):
    return hub.client.get("hyperjob", name).status.phase


def noise():
    text = base64.b64encode(os.urandom(300_000)).decode()
    return config_map(f"noise-{os.urandom(4).hex()}", text)


@pytest.mark.long
def test_an_old_backup_stops_no_job_and_runs_none_again(hubs, roamer, tmp_path):
    hub, file = hubs.add().start(), tmp_path / "backup"
    west = roamer(hub, "west", nodes=1).connect().ready()
    east = roamer(hub, "east", nodes=1).connect().ready()
    outdated = join(hub, "north")
    hub.client.apply(secret(), job("ends", clusterNames=["west"]))
    hub.client.apply(job("later", clusterNames=["west"]))
    until(lambda: phase(hub, "ends") == "Running")
    hub.client.create_join_token("south")
    assert hyperfed("backup", file, "--config", hub.folder / "config.yaml").returncode == 0
    assert file.stat().st_mode & 0o777 == 0o600
    west.finish()
    hub.client.apply(job("unknown", clusterNames=["east"]))
    until(lambda: west.running == ["later-trainer-0"] and east.running)
    join(hub, "north")

    restore = ["restore", file, *hubs.restore_flags()]
    assert "a hub is leading" in hyperfed(*restore, "--force").stderr
    hub.kill(signal.SIGTERM)
    before = hubs.etcd.contents()
    assert "--force" in hyperfed(*restore).stderr
    (tmp_path / "cut").write_bytes(file.read_bytes()[:-80])
    assert "damaged" in hyperfed("restore", tmp_path / "cut", *restore[2:], "--force").stderr
    assert hubs.etcd.contents() == before

    # What a restore leaves when it is interrupted.
    hubs.etcd.put(SEAL, RESTORING)
    assert hub.launch().process.wait(60) == 1
    assert "run `hyperfed restore` again" in hub.recent_log
    assert "restored 7 objects" in hyperfed(*restore).stdout
    assert not [key for key in hubs.etcd.contents() if key.startswith(fmt.key(fmt.JOINS))]

    hub.start()
    west.connect().ready()
    east.connect().ready()
    until(lambda: (phase(hub, "ends"), phase(hub, "later")) == ("Completed", "Running"))
    assert names(hub.client.strays()) == east.running == ["unknown-trainer-0"]
    assert west.created == ["ends-trainer-0", "later-trainer-0"]
    assert west.running == ["later-trainer-0"]
    assert names(hub.client.list("secret")) == ["login"]
    north = roamer(hub, "north", credential=outdated).connect()
    assert until(lambda: north.error).code() is grpc.StatusCode.UNAUTHENTICATED


def test_no_change_to_a_backup_goes_unnoticed(tmp_path):
    cipher, key = Cipher(tmp_path, b"root"), fmt.key(fmt.SUMMARIES, "west")
    packer = Packer(cipher)
    whole = packer.header(7, 1.5) + packer.record(key, b"value") + packer.trailer()
    assert unpack(whole.splitlines(keepends=True), cipher) == {key: b"value"}
    cut = [whole[:length] for length in range(len(whole) - 1)]
    flipped = [whole[:n] + bytes([whole[n] ^ 1]) + whole[n + 1 :] for n in range(len(whole))]
    for damaged in (*cut, *flipped, whole + whole):
        with pytest.raises(errors.InvalidError):
            unpack(damaged.splitlines(keepends=True), cipher)
    with pytest.raises(errors.InvalidError, match="newer"):
        unpack([b'{"hyperfedBackup": 3, "storeFormat": 1}\n'])


def test_a_backups_parts_cant_be_dropped_or_swapped_under_a_new_checksum(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "_PART_BYTES", 1)
    cipher, keys = Cipher(tmp_path, b"root"), [fmt.key(fmt.SUMMARIES, name) for name in "ab"]

    def lines():
        packer = Packer(cipher)
        records = (packer.record(key, b"value") for key in keys)
        return [packer.header(7, 1.5), *records, packer.trailer().splitlines(keepends=True)[0]]

    def summed(*lines):
        return [*lines, orjson.dumps({"sha256": hashlib.sha256(b"".join(lines)).hexdigest()})]

    (header, first, second, last), other = lines(), lines()
    assert list(unpack(summed(header, first, second, last), cipher)) == keys
    for parts in [(), (first, second), (first, last), (second, first, last), other[1:]]:
        with pytest.raises(errors.InvalidError, match="damaged"):
            unpack(summed(header, *parts), cipher)


def test_a_store_in_a_newer_format_is_left_alone(hubs):
    hubs.etcd.put(fmt.key(fmt.OBJECTS, "novelty", "", "x"), b'{"v": 1, "data": {}}')
    hubs.etcd.put(SEAL, b'{"v": 2, "data": {}}')
    before, hub = hubs.etcd.contents(), hubs.add().launch()
    assert hub.process.wait(60) == 1
    assert "the store has format 2" in hub.log
    assert hubs.etcd.contents() == before


@pytest.mark.variant
def test_deleting_gets_a_hub_out_of_a_full_etcd(own_hub, roamer, tmp_path):
    hub = own_hub("--etcd-quota", "4")
    west = roamer(hub, "west").connect().ready()
    hub.client.apply(job("runs"))
    until(lambda: phase(hub, "runs") == "Running")

    def fill():
        with suppress(errors.HyperfedError):
            hub.client.apply(noise())
        return "etcd is full; delete" in hub.log

    until(fill)
    assert west.renews()
    # With the same quota, another defragmentation might just get it under 90%.
    hub.start("--etcd-quota", "3")
    west.connect().sync()
    with pytest.raises(errors.HyperfedError, match="etcd is full"):
        hub.client.apply(job("more"))
    assert phase(hub, "runs") == "Running"
    hub.client.backup(tmp_path / "backup")

    first, *others = hub.client.list("configmap")
    hub.client.delete(first)
    hub.client.delete_many(others)

    # It may have had room midway and lost it: etcd rewrites whole pages of these large values.
    def accepted():
        with suppress(errors.HyperfedError):
            return hub.client.apply(job("more"))

    until(accepted)
    assert "etcd has room again" in hub.log
    until(lambda: west.running == ["more-trainer-0", "runs-trainer-0"])
    assert west.created == ["runs-trainer-0", "more-trainer-0"]

    hub.stop()
    restored = hyperfed("restore", tmp_path / "backup", "--data-dir", hub.folder, "--force")
    assert restored.returncode == 0, restored.stderr
    assert names(hub.start().client.list("hyperjob")) == ["runs"]


def test_the_documented_way_out_of_a_full_external_etcd(tmp_path):
    program = find_programs("etcd")["etcd"].with_name("etcdctl")
    if not program.exists():
        pytest.skip("this etcd came without etcdctl")
    with (
        Quorum(tmp_path, f"--quota-backend-bytes={4 << 20}", size=1) as etcd,
        Replicas(tmp_path, etcd) as replicas,
    ):
        client, tls = replicas.add().start().client, etcd.client_tls

        def etcdctl(*words):
            flags = [f"--cacert={tls.ca}", f"--cert={tls.cert}", f"--key={tls.key}"]
            command = [program, f"--endpoints=https://{etcd.members[0].address}", *flags, *words]
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout

        def refusal():
            try:
                client.apply(noise())
            except errors.HyperfedError as error:
                return str(error)

        assert "etcd is full" in until(refusal)
        for item in client.list("configmap"):
            client.delete(item)
        revision = re.search(r'"Revision" : (\d+)', etcdctl("endpoint", "status", "-w", "fields"))
        etcdctl("compact", "--physical", revision[1])
        etcdctl("defrag", "--cluster")
        etcdctl("alarm", "disarm")
        assert refusal() is None


def test_finished_work_and_old_history_go(hubs, roamer):
    hub = hubs.add("--retention", "1s", "--history", "1s").start()
    west = roamer(hub, "west").connect().ready()
    [ends] = hub.client.apply(job("ends"))
    until(lambda: west.running)
    west.finish()
    hub.client.apply(job("stays"))
    until(lambda: names(hub.client.list("hyperjob")) == ["stays"])
    until(lambda: not any(ends.metadata.uid in key for key in hubs.etcd.contents()))
    version = ends.metadata.resource_version

    def compacted():
        try:
            old = rpc.RangeRequest(key=b"/", revision=int(version))
            hubs.etcd.members[0].call(rpc.KVStub, "Range", old)
        except grpc.RpcError as error:
            return "compacted" in error.details()

    until(compacted)
    watch = api_pb2.WatchRequest(kind="hyperjob", resource_version=version)
    assert hub.refusal("Watch", watch).code() is grpc.StatusCode.OUT_OF_RANGE
    assert west.running == ["stays-trainer-0"]


def test_a_dead_cluster_is_evicted_or_removed_by_force(hub, member):
    def cluster(*words, status=0):
        return call("cluster", *words, "--config", hub.config_path, status=status)

    north = member("north")
    hub.client.apply(job("done"))
    until(lambda: north.running)
    north.finish()
    hub.client.apply(job("moves"))
    until(lambda: (phase(hub, "done"), phase(hub, "moves")) == ("Completed", "Running"))
    north.close()
    west = member("west")

    refused = cluster("remove", "north", status=1)
    assert "moves-trainer-0" in refused.stderr
    assert "done-trainer-0" not in refused.stderr
    assert cluster("remove", "north", "--force").stdout.splitlines()[2:] == [
        "  default/done-trainer-0 (finished)",
        "  default/moves-trainer-0 (unfinished)",
    ]
    until(lambda: west.running == ["moves-trainer-0"])

    west.close()
    east = member("east")
    assert "may still run" in cluster("evict", "west").stderr
    until(lambda: east.running == ["moves-trainer-0"])
    cluster("uncordon", "west")
    assert hub.client.get("cluster", "west").spec == {}
