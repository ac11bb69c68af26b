"""Tests replicas that keep their bundles in a real S3 server, which is SeaweedFS on loopback."""

import json
import os
import socket

import pytest

from hyperfed import AsyncClient, Client, UnavailableError
from hyperfed_services.bundles.s3 import Bucket
from hyperfed_services.runtime.processes import free_port, spawn
from hyperfed_services.runtime.programs import find_programs
from tests.sdk.bundles.folders import archive_of
from tests.services.agents import ScriptedAgent
from tests.services.bundles.archives import noisy_bundle, using
from tests.services.bundles.test_transfers import fetch
from tests.services.objects import job
from tests.services.replicas import Quorum, Replicas
from tests.support import until

pytestmark = pytest.mark.long

URL, KEY, SECRET = "s3://code/hub", "test-key", "test-secret"


@pytest.fixture
def endpoint(tmp_path, monkeypatch):
    """The server's URL. With the credentials given, boto3 looks for none anywhere else."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    variables = {"ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET, "EC2_METADATA_DISABLED": "true"}
    variables |= dict.fromkeys(("CONFIG_FILE", "SHARED_CREDENTIALS_FILE"), os.devnull)
    for name, value in variables.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (folder := tmp_path / "weed").mkdir()
    credentials = [{"accessKey": KEY, "secretKey": SECRET}]
    identity = {"name": "hub", "credentials": credentials, "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    parts = ("master", "volume", "filer", "s3")
    flags = {f"{part}.port{sort}": free_port() for part in parts for sort in ("", ".grpc")}
    flags |= {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "dir": ".", "master.telemetry": "false"}
    flags |= {"s3": "true", "s3.config": "s3.json", "s3.port.iceberg": 0}
    flags |= {"s3.localSocket": "s3.sock", "filer.localSocket": "filer.sock"}
    flags |= {"master.raftHashicorp": "true", "master.volumeSizeLimitMB": 256}
    command = [find_programs("weed")["weed"], "server", *(f"-{k}={v}" for k, v in flags.items())]
    server = spawn(command, log=folder / "log", cwd=folder)

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", flags["s3.port"])) == 0

    try:
        until(lambda: listens() or server.poll() is not None)
        assert server.poll() is None, (folder / "log").read_text()
        Bucket(URL, url := f"http://127.0.0.1:{flags['s3.port']}")._s3.create_bucket(Bucket="code")
        yield url
    finally:
        server.kill()
        server.wait()


async def test_replicas_share_a_bucket_and_transfers_outlast_a_hub(endpoint, tmp_path, monkeypatch):
    with (
        Quorum(tmp_path, size=1) as etcd,
        Replicas(tmp_path, etcd) as hubs,
        noisy_bundle(tmp_path, 24 << 20) as bundle,
    ):
        first, second = hubs.start(2, "--bundle-store", URL, "--bundle-endpoint", endpoint)

        def kill(done, _):
            if done > 2 << 20:
                first.kill()

        async with AsyncClient(hubs.config()) as client:
            assert await client.upload_bundle(bundle, progress=kill)
        assert not first.running
        first.start()
        assert not first.client.upload_bundle(bundle)
        with Client(hubs.config()) as client:
            client.download_bundle(bundle.digest, tmp_path / "back", progress=kill)
        assert not first.running
        assert (tmp_path / "back").read_bytes() == archive_of(bundle)

        second.client.apply(using(job(), bundle.digest))
        west = ScriptedAgent(second, "west").connect()
        until(lambda: west.running)
        rest = fetch(second, west.credential, bundle.digest, offset=20_000_001)
        west.close()
        assert rest == archive_of(bundle)[20_000_001:]
        assert not any("Traceback" in hub.log for hub in hubs.all)

    bucket = Bucket(URL, endpoint)
    [name] = bucket.sizes()
    for _ in range(2):
        bucket.delete(name)
    assert (bucket.size(name), bucket.sizes()) == (None, {})
    with pytest.raises(FileNotFoundError):
        next(bucket.read(name, 0, 1))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    with pytest.raises(UnavailableError, match="SignatureDoesNotMatch"):
        Bucket(URL, endpoint).sizes()
