"""Tests the client and the informer, against a real API server where one can show the case."""

import asyncio
import sys
import tempfile

import orjson
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from hyperfed.errors import ConfigError
from hyperfed.kube import Informer, KubeClient, KubeError, credentials, informer
from tests.agent.rig import Relay, edited_kubeconfig
from tests.support import eventually


class Log:
    def __init__(self, client, path):
        self.changes, self.finals = [], []
        self.informer = Informer(
            client,
            path,
            lambda old, new: self.changes.append((old, new)),
            slim=lambda obj: obj["data"]["v"],
            on_deleted=self.finals.append,
        )


@pytest.fixture
def maps(namespace):
    return f"/api/v1/namespaces/{namespace}/configmaps"


def entry(name, value):
    return {"metadata": {"name": name, "uid": name, "resourceVersion": value}, "data": {"v": value}}


async def put(kube, maps, name, value):
    return await kube.create(maps, {"metadata": {"name": name}, "data": {"v": value}})


async def test_verbs_and_their_errors(kube, maps):
    await kube.create(maps, {"metadata": {"name": "a"}}, dry_run=True)
    made = await put(kube, maps, "a", "1")
    await kube.replace(f"{maps}/a", made | {"data": {"v": "2"}})
    await kube.patch(f"{maps}/a", {"data": {"w": "3"}})
    patched = await kube.patch(f"{maps}/a", [{"op": "remove", "path": "/data/v"}], "json")
    assert patched["data"] == {"w": "3"}
    with pytest.raises(KubeError) as conflict:
        await kube.delete(f"{maps}/a", uid="another")
    await kube.delete(f"{maps}/a", uid=made["metadata"]["uid"])
    with pytest.raises(KubeError, match='"a" not found') as missing:
        await kube.get(f"{maps}/a")
    assert (conflict.value.status, missing.value.status) == (409, 404)


async def test_pages_then_events_of_any_size(kube, maps, spawn, monkeypatch):
    monkeypatch.setattr(informer, "PAGE_SIZE", 2)
    for n in range(5):
        await put(kube, maps, f"m{n}", str(n))
    log = Log(kube, maps)
    spawn(log.informer.run())
    await log.informer.synced.wait()
    assert list(log.informer.items.values()) == list("01234")
    await put(kube, maps, "large", "x" * 900_000)
    await kube.patch(f"{maps}/m0", {"metadata": {"labels": {"not": "kept"}}})
    await kube.delete(f"{maps}/m0")
    await eventually(lambda: log.finals == ["0"])
    assert log.changes[5:] == [(None, "x" * 900_000), ("0", None)]


async def test_a_watch_resumes_where_it_was_cut(kube, kubeconfig, maps, spawn, tmp_path):
    await put(kube, maps, "a", "1")
    async with (
        Relay(kubeconfig, tmp_path / "config") as relay,
        await KubeClient.open(relay.kubeconfig) as client,
    ):
        log = Log(client, maps)
        task = spawn(log.informer.run())
        await log.informer.synced.wait()
        relay.cut()
        await eventually(lambda: "can't reach" in log.informer.trouble)
        await kube.delete(f"{maps}/a")
        relay.mend()
        await eventually(lambda: log.finals == ["1"] and not log.informer.trouble)
        task.cancel()


async def test_a_watch_that_outstays_its_time_is_dead(kube, maps, monkeypatch):
    monkeypatch.setattr("hyperfed.kube.client.OVERDUE_SECONDS", -59.7)
    with pytest.raises(KubeError, match="didn't answer in time"):
        async with kube.watch(maps, {}, 60) as events:
            await anext(events)


async def test_a_kind_that_is_not_served_is_empty(kube, spawn):
    log = Log(kube, "/apis/example.com/v1/sculptures")
    spawn(log.informer.run())
    await log.informer.synced.wait()
    assert (log.informer.served, log.informer.trouble, log.changes) == (False, "", [])


async def test_expired_versions_lead_to_a_new_list(kubeconfig, spawn, tmp_path):
    """Scripted, since a real API server forgets old versions only after minutes."""
    gone = {"kind": "Status", "code": 410, "reason": "Expired", "message": "too old"}
    replaced = {"metadata": {"name": "b", "uid": "new"}, "data": {"v": "2"}}
    bookmark = {"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": "7"}}}

    def page(*items, **metadata):
        return 200, {"metadata": {"resourceVersion": "5"} | metadata, "items": items}

    script = [
        page(entry("stale", "0"), **{"continue": "next"}),
        (410, gone),
        page(entry("a", "1"), entry("b", "2"), entry("c", "3")),
        (200, bookmark),
        (200, {"type": "ERROR", "object": gone}),
        page(replaced, entry("c", "3")),
    ]
    queries, finished = [], asyncio.Event()

    async def answer(request):
        queries.append(request.query.get("continue") or request.query.get("resourceVersion"))
        if not script:
            await finished.wait()
            return web.Response()
        status, body = script.pop(0)
        return web.Response(status=status, body=orjson.dumps(body) + b"\n")

    app = web.Application()
    app.router.add_get("/things", answer)
    async with TestServer(app) as server:
        path = edited_kubeconfig(kubeconfig, tmp_path / "c", {"server": str(server.make_url(""))})
        with pytest.raises(ConfigError, match="plain text"):
            await KubeClient.open(path)
        async with await KubeClient.open(path, allow_plaintext=True) as client:
            log = Log(client, "/things")
            task = spawn(log.informer.run())
            await eventually(lambda: len(queries) == 7)
            task.cancel()
            finished.set()
    assert queries == [None, "next", None, "5", "7", None, "5"]
    assert log.changes[3:] == [("1", None), ("2", None), (None, "2")]
    assert not log.finals


@pytest.mark.parametrize("source", ["tokenFile", "exec"])
async def test_a_rotated_token_is_picked_up(kube, kubeconfig, namespace, tmp_path, source):
    accounts = f"/api/v1/namespaces/{namespace}/serviceaccounts"
    await kube.create(accounts, {"metadata": {"name": "agent"}})
    token = (await kube.create(f"{accounts}/agent/token", {"spec": {}}))["status"]["token"]
    file, version = tmp_path / "token", "client.authentication.k8s.io/v1"
    show = f"print(open({str(file)!r}).read())"
    plugin = {"apiVersion": version, "command": sys.executable, "args": ["-c", show]}
    user = {source: str(file) if source == "tokenFile" else plugin}

    def rotate(value):
        credential = {"apiVersion": version, "kind": "ExecCredential", "status": {"token": value}}
        file.write_text(
            f"{value}\n" if source == "tokenFile" else orjson.dumps(credential).decode()
        )

    async def status():
        try:
            await client.get("/apis")
        except KubeError as error:
            return error.status
        return 200

    async def accepted():
        return await status() == 200

    rotate("expired")
    path = edited_kubeconfig(kubeconfig, tmp_path / "config", user=user)
    async with await KubeClient.open(path) as client:
        assert await status() == 401
        rotate(token)
        await eventually(accepted)


async def test_the_server_name_is_verified(kubeconfig, tmp_path):
    path = edited_kubeconfig(kubeconfig, tmp_path / "c", {"tls-server-name": "other.invalid"})
    async with await KubeClient.open(path) as client:
        with pytest.raises(KubeError, match="Hostname mismatch"):
            await client.get("/version")


async def test_no_copy_of_a_key_stays_on_disk(kubeconfig, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    first = await credentials.load(kubeconfig, None)
    assert (await credentials.load(kubeconfig, None, first)).tls is first.tls
    assert list(tmp_path.iterdir()) == []


async def test_unusable_credentials_are_named(kubeconfig, tmp_path, monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    (tmp_path / "garbled").write_text("token: hunter2: [")
    failing = {"exec": {"apiVersion": "v1", "command": sys.executable, "args": ["-c", "exit(1)"]}}
    cases = [
        (None, None, "give a kubeconfig"),
        (tmp_path / "absent", None, "no such file"),
        (tmp_path / "garbled", None, "mapping values"),
        (kubeconfig, "elsewhere", "elsewhere"),
        (edited_kubeconfig(kubeconfig, tmp_path / "c", user=failing), None, "process returned 1"),
        (edited_kubeconfig(kubeconfig, tmp_path / "d", user={"as": "x"}), None, "neither a token"),
    ]
    for path, context, message in cases:
        with pytest.raises(ConfigError, match=message) as caught:
            await KubeClient.open(path, context)
        assert "hunter2" not in str(caught.value)
