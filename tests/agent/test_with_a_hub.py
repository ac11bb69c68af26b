"""Tests a real agent in a real member, with a real hub."""

import asyncio

import pytest

from hyperfed.allowance import Allowance
from hyperfed_agent import AgentSettings, run
from hyperfed_agent.connection import identity
from hyperfed_services.runtime.processes import free_port
from tests.agent.objects import CLUSTER
from tests.agent.test_in_a_pod import probe
from tests.services.agents import ScriptedAgent
from tests.services.objects import job, secret
from tests.support import eventually

pytestmark = pytest.mark.long


@pytest.fixture
def start_agent(tmp_path, kubeconfig, namespace, spawn):
    async def start(hub, **options):
        token = hub.client.create_join_token(CLUSTER).token
        where = {"join_token": token, "lease_namespace": namespace}
        spawn(run(AgentSettings((hub.address,), tmp_path / "agent", kubeconfig, **where | options)))
        await eventually(lambda: hub.client.get("cluster", CLUSTER).status.phase == "Ready", 60)

    return start


async def test_work_that_an_owner_forbids_says_why_or_goes_elsewhere(own_hub, start_agent, kube):
    hub = own_hub()
    await start_agent(hub, allowance=Allowance.parse(["default"], ["vcjob"]))
    pulling = job("pulls", pod={"imagePullSecrets": [{"name": "login"}]})
    *_, pulls = hub.client.apply(secret(), pulling)
    [foreign] = hub.client.apply(job("foreign"), namespace="kube-public")

    def says(workload, words):
        waiting = hub.client.get(workload).status.waiting
        assert waiting
        assert any(words in reason.message for reason in waiting.reasons), waiting
        return True

    await eventually(lambda: says(foreign, "doesn't allow the namespace kube-public"))
    await eventually(lambda: says(pulls, "doesn't allow the kind secret"))
    west = await asyncio.to_thread(lambda: ScriptedAgent(hub, "west").connect().ready())
    await eventually(lambda: west.running == ["pulls-trainer-0"])
    west.close()
    assert (await kube.get("/api/v1/namespaces/default/secrets"))["items"] == []


async def test_an_agent_outlives_its_first_credential(own_hub, start_agent, tmp_path, caplog):
    health = f"127.0.0.1:{free_port()}"
    hub = own_hub("--credential-ttl", "9s", "--health-listen", health)
    await start_agent(hub)
    first = identity.load(tmp_path / "agent").credential

    def outlived():
        """A credential's last part but one is when it was issued, in milliseconds."""
        latest = identity.load(tmp_path / "agent").credential
        return int(latest.split(".")[-2]) > int(first.split(".")[-2]) + 9000

    await eventually(outlived)
    assert "a later credential" in hub.refusal("Answer", iter(()), first).details()
    assert hub.log.count(f"the agent of {CLUSTER} is connected") == 1

    async def readiness(expected):
        async with asyncio.timeout(30):
            while await probe(health, "readyz") != expected:
                await asyncio.sleep(0.1)

    await readiness((200, "ok"))
    etcd = hub.etcd
    etcd.suspend()
    try:
        await readiness((503, "out of touch with etcd"))
        assert await probe(health, "healthz") == (200, "ok")
    finally:
        etcd.resume()
    await readiness((200, "ok"))

    hub.client.delete("cluster", CLUSTER)
    await eventually(lambda: "was removed" in caplog.text)
