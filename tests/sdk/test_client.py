"""Tests the clients, against a real hub."""

import asyncio
import inspect
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Event

import pytest

import hyperfed
from hyperfed import AsyncClient, Client, manifests
from hyperfed_services.runtime.processes import free_port
from tests.services.objects import config_map, job, names
from tests.support import until


def test_a_job_from_a_file_runs_to_its_end(hub, member, tmp_path, monkeypatch):
    west = member("west")
    (tmp_path / "llm.json").write_text(json.dumps(job(children=2)))
    monkeypatch.setenv("HYPERFED_CONFIG", str(hub.config_path))
    with Client() as client:
        [llm] = client.apply(str(tmp_path / "llm.json"))
        llm = client.wait(llm, timeout=30, progress=lambda _: west.finish())
    assert llm.status.phase == "Completed"
    assert llm.status.replicated_jobs_status[0].succeeded == 2


def test_both_clients_have_the_same_methods():
    def methods(cls):
        found = inspect.getmembers(cls, inspect.isfunction)
        return {name: inspect.signature(f) for name, f in found if not name.startswith("_")}

    assert methods(Client) == methods(AsyncClient)
    assert "wait" in methods(Client)


async def test_the_async_client(hub, member, tmp_path):
    west = member("west")
    (tmp_path / "llm.json").write_text(json.dumps(job()))
    async with AsyncClient(hub.config_path) as client:
        [llm] = await client.apply(tmp_path / "llm.json")
        ending = asyncio.create_task(client.wait(llm, timeout=30))
        async for event in client.watch("hj"):
            if event.resource.status.phase == "Running":
                break
        west.finish()
        assert (await ending).status.phase == "Completed"
        await client.delete(llm)
        with pytest.raises(hyperfed.NotFoundError):
            await client.get(llm)


async def test_an_async_wait_can_be_cancelled(hub):
    async with AsyncClient(hub.config) as client:
        [llm] = await client.apply(job())
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(client.wait(llm), 0.2)
        assert names(await client.list("hj")) == ["llm"]


async def test_the_blocking_client_works_inside_an_event_loop(client):
    assert names(client.apply(config_map())) == ["settings"]


def test_typed_models(client):
    model = manifests.ConfigMap(metadata=manifests.Metadata(name="typed"), data={"a": "b"})
    assert client.apply(model)[0].to_dict()["data"] == {"a": "b"}
    with pytest.raises(hyperfed.InvalidError) as caught:
        manifests.ConfigMap(metadata={"name": 1}, dtaa={})
    assert [problem.path for problem in caught.value.problems] == ["metadata.name", "dtaa"]


def test_namespaces(hub):
    with Client(hub.config, namespace="team") as client:
        assert client.apply(config_map())[0].namespace == "team"
        assert client.get("cm", "settings").namespace == "team"
        assert client.list("cm", namespace="default") == []
        with pytest.raises(hyperfed.InvalidError, match="namespace"):
            client.apply(config_map(namespace="other"))


def test_a_manifest_warning_points_at_the_caller(client):
    with pytest.warns(hyperfed.ManifestWarning, match="restartPolicy") as caught:
        client.apply(job(pod={"restartPolicy": "Always"}))
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    "call",
    [
        lambda client: client.apply(),
        lambda client: client.apply("no-such-file.yaml"),
        lambda client: client.apply(7),
        lambda client: client.get("hj"),
        lambda client: client.list("nonsense"),
        lambda client: client.list("hj", page_size=-1),
        lambda client: client.patch("hj/a", patch={"spec": {1, 2}}),
        lambda client: client.wait("hj/a", condition="Happy"),
        lambda client: client.create_join_token("west", ttl=-1),
        lambda client: next(client.watch("hj", selector="a in (")),
    ],
)
def test_bad_arguments_are_invalid_errors(client, call):
    with pytest.raises(hyperfed.InvalidError):
        call(client)


def test_apply_takes_a_list(client):
    assert names(client.apply([config_map("a"), config_map("b")])) == ["a", "b"]
    assert names(client.apply(client.list("cm"))) == ["a", "b"]


def test_wait_gives_up_when_the_other_end_comes(client, member):
    west = member("west")
    [llm] = client.apply(job())
    with pytest.raises(hyperfed.WaitFailedError, match=r"ended Failed.*llm-trainer-0"):
        client.wait(llm, progress=lambda _: west.finish("Failed"))
    assert client.wait(llm, condition="Finished").status.phase == "Failed"


def test_wait_times_out_with_the_reason(client):
    with pytest.raises(hyperfed.WaitTimeoutError, match=r"it is Pending: .*cluster"):
        client.wait(*client.apply(job()), timeout=0.2)


def test_wait_ends_when_the_job_is_deleted_or_replaced(client):
    [llm] = client.apply(job())
    with pytest.raises(hyperfed.WaitFailedError, match="was deleted"):
        client.wait(llm, progress=lambda _: client.delete(llm))
    with pytest.raises(hyperfed.WaitFailedError, match="was deleted"):
        client.wait(llm)
    client.apply(job())
    with pytest.raises(hyperfed.WaitFailedError, match="was deleted"):
        client.wait(llm)


def test_waits_outlast_a_restart_of_the_hub(hub, client, member):
    west, begun = member("west"), Event()
    [llm] = client.apply(job())
    until(lambda: west.running)
    with ThreadPoolExecutor() as pool:
        before = pool.submit(client.wait, "hj/llm", timeout=60, progress=lambda _: begun.set())
        assert begun.wait(30)
        hub.stop()
        during = pool.submit(client.wait, llm, timeout=60)
        with pytest.raises(hyperfed.WaitTimeoutError):
            client.wait(llm, timeout=0.2)
        hub.start()
        west.connect().ready().finish()
        assert [wait.result().status.phase for wait in (before, during)] == ["Completed"] * 2


def test_the_next_address_is_tried(hub):
    config = replace(hub.config, hubs=(f"127.0.0.1:{free_port()}", hub.address))
    with Client(config) as client:
        assert names(client.apply(config_map())) == ["settings"]
