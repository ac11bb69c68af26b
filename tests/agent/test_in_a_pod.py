"""Tests what agents in pods need: probes, a credential that any of them finds, and shared keys."""

import asyncio
import base64
from dataclasses import replace
from functools import partial

import aiohttp
import grpc
import orjson
import pytest

from hyperfed import ConfigError
from hyperfed.allowance import Allowance
from hyperfed.health import Readiness, serve_health
from hyperfed.v1.gateway_pb2 import ConnectResponse
from hyperfed_agent.connection import identity
from hyperfed_cli.key_secret import edit_secret
from hyperfed_services.access.key_folder import add_store_key, complete
from hyperfed_services.runtime.processes import free_port
from tests.support import eventually


async def probe(address, path):
    async with aiohttp.ClientSession() as session, session.get(f"http://{address}/{path}") as got:
        return got.status, (await got.text()).strip()


async def test_probes_say_why_and_a_faulty_address_is_named():
    address, readiness = f"127.0.0.1:{free_port()}", Readiness()
    async with serve_health(address, readiness):
        assert await probe(address, "healthz") == (200, "ok")
        assert await probe(address, "readyz") == (503, "starting")
        for faulty, words in [(address, "can't listen"), ("8081", "not an address")]:
            with pytest.raises(ConfigError, match=words):
                await serve_health(faulty, readiness).__aenter__()


async def test_a_renewed_credential_is_used_and_passes_to_another_pod(rig, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    stream = await rig.start(health_listen=address, allowance=Allowance(("a",), ("vcjob",)))
    assert await probe(address, "readyz") == (200, "ok")
    assert (stream.member.allowed_namespaces, stream.member.allowed_kinds) == (["a"], ["vcjob"])
    assert stream.hello.renews
    assert rig.gateway.joins[0].renews

    stream.outgoing.put_nowait(ConnectResponse(credential="renewed"))
    await eventually(lambda: stream.saved == ["renewed"])
    assert identity.load(rig.settings.state_dir).credential == "renewed"
    stream.end()
    assert (await rig.next_stream()).authorization == "Bearer renewed"

    await rig.stop()
    stream = await rig.start(state_dir=tmp_path / "another")
    assert (stream.authorization, len(rig.gateway.joins)) == ("Bearer renewed", 1)


@pytest.mark.parametrize("ahead", ["secret", "folder"])
async def test_an_agent_starts_with_the_later_of_its_two_credentials(rig, kube, ahead):
    """It crashed between the two writes, it was a standby, or the Secret was restored."""
    await rig.start()
    await rig.stop()
    issued = {"secret": 1, "folder": 1, ahead: 2}
    await share(rig, kube, f"hfa2.west.7.{issued['secret']}.ab")
    own = holding(rig, f"hfa2.west.7.{issued['folder']}.ab")
    (rig.settings.state_dir / "identity.json").write_bytes(own)
    assert (await rig.start()).authorization == "Bearer hfa2.west.7.2.ab"


async def test_a_refused_agent_takes_the_credential_that_another_has_saved(rig, kube):
    stream = await rig.start()
    await share(rig, kube, "hfa2.west.7.2.ab")
    stream.end(grpc.StatusCode.UNAUTHENTICATED)
    assert (await rig.next_stream()).authorization == "Bearer hfa2.west.7.2.ab"


def holding(rig, credential):
    return orjson.dumps(replace(identity.load(rig.settings.state_dir), credential=credential))


async def share(rig, kube, credential):
    path = f"/api/v1/namespaces/{rig.settings.lease_namespace}/secrets/hyperfed-agent"
    await kube.patch(path, {"stringData": {"identity.json": holding(rig, credential).decode()}})


async def test_keys_in_a_secret_are_made_once_and_only_added_to(kube, kubeconfig, namespace):
    edit = partial(edit_secret, f"{namespace}/keys", kubeconfig)

    async def files():
        data = (await kube.get(f"/api/v1/namespaces/{namespace}/secrets/keys"))["data"]
        return {name: base64.b64decode(value) for name, value in data.items()}

    async def changed_by(change):
        before = await files()
        await edit(change)
        return {name for name, value in (await files()).items() if before.get(name) != value}

    await asyncio.gather(*(edit(partial(complete, etcd_hosts=["a"])) for _ in range(2)))
    assert {"ca.key", "admin.token", "agents.key", "etcd-client.key"} < set(await files())
    assert await changed_by(partial(complete, etcd_hosts=["a"])) == set()
    moved = await changed_by(partial(complete, etcd_hosts=["*.b.svc"]))
    assert moved == {"etcd-server.crt", "etcd-server.key"}
    assert await changed_by(partial(add_store_key, delay=0)) == {"store.keys"}
