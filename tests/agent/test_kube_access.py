"""Tests exec plugins, proxies and Retry-After, against a scripted API server on loopback."""

import asyncio
import ssl
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from types import SimpleNamespace

import orjson
import pytest
import yaml
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from hyperfed.errors import ConfigError
from hyperfed.kube import Informer, KubeClient, KubeError, login, pauses, plugins
from hyperfed.kube.proxies import proxy_for
from hyperfed_services.runtime.pki import Authority
from tests.support import eventually

VERSION = "client.authentication.k8s.io/v1"


@pytest.fixture
async def api(tmp_path):
    """It notes each request's token, and answers by `refusals`, which has paths and tokens."""
    authority, seen, refusals = Authority(tmp_path, "api"), [], {}
    files = authority.issue("api", ["127.0.0.1", "api.test"])
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(files.cert, files.key)

    async def answer(request):
        seen.append(request.headers.get("Authorization", "").removeprefix("Bearer "))
        status, headers = refusals.get(request.path) or refusals.get(seen[-1]) or (200, {})
        return web.json_response({}, status=status, headers=headers)

    def open_(user=None, host="127.0.0.1"):
        cluster = {"server": f"https://{host}:{server.port}", "certificate-authority": "ca.crt"}
        config = {
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": user or {"token": "t"}}],
            "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
            "current-context": "x",
        }
        (tmp_path / "kubeconfig").write_text(yaml.safe_dump(config))
        return KubeClient.open(tmp_path / "kubeconfig")

    server = RawTestServer(answer)
    await server.start_server(ssl=tls)
    yield SimpleNamespace(open=open_, seen=seen, refusals=refusals, port=server.port)
    await server.close()


class Plugin:
    """It counts its runs, and each waits until there is an answer to take."""

    def __init__(self, folder):
        self._folder, script = folder, folder / "plugin"
        waiting = "until [ -e answer ]; do sleep 0.02; done"
        script.write_text(
            f"#!/bin/sh\ncd {folder}; echo >>runs; {waiting}; cat answer; rm answer\n"
        )
        script.chmod(0o700)
        self.user = {"exec": {"apiVersion": VERSION, "command": "./plugin"}}

    def give(self, **status):
        answer = {"apiVersion": VERSION, "kind": "ExecCredential", "status": status}
        (self._folder / "next").write_bytes(orjson.dumps(answer))
        (self._folder / "next").rename(self._folder / "answer")

    @property
    def runs(self):
        return len((self._folder / "runs").read_text())


async def test_a_plugins_lasting_token_is_kept_until_it_is_refused(api, tmp_path, monkeypatch):
    monkeypatch.setattr(login, "_REREAD_SECONDS", 0)
    plugin = Plugin(tmp_path)
    plugin.give(token="first")
    async with await api.open(plugin.user) as client:
        for _ in range(5):
            await client.get("/open")
        assert plugin.runs == 1
        api.refusals |= {"first": (401, {}), "/open": (200, {})}
        refused = asyncio.gather(*(client.get("/closed") for _ in range(5)))
        await eventually(lambda: plugin.runs == 2)
        await client.get("/open")
        plugin.give(token="second")
        await refused
    assert (plugin.runs, api.seen[-5:]) == (2, ["second"] * 5)


async def test_a_plugin_runs_again_at_expiry_while_calls_go_on(api, tmp_path, monkeypatch):
    monkeypatch.setattr(plugins, "_LEAST_SECONDS", 0)
    plugin = Plugin(tmp_path)
    plugin.give(token="first", expirationTimestamp=f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}")

    async def token():
        await client.get("/")
        return api.seen[-1]

    async def renewed():
        return await token() == "second"

    async with await api.open(plugin.user) as client:
        assert await token() == "first"
        await eventually(lambda: plugin.runs == 2)
        assert await token() == "first"
        plugin.give(token="second", expirationTimestamp="2999-01-01T00:00:00Z")
        await eventually(renewed)
    assert plugin.runs == 2


async def test_a_plugin_may_give_a_certificate(api, tmp_path):
    plugin, files = Plugin(tmp_path), Authority(tmp_path, "api").issue("me")
    plugin.give(clientCertificateData=files.cert.read_text(), clientKeyData=files.key.read_text())
    async with await api.open(plugin.user) as client:
        assert files.cert.read_bytes() in client._login.current().tls_source


@pytest.mark.parametrize("status", [429, 503])
async def test_a_request_is_not_repeated_before_its_retry_after(api, monkeypatch, status):
    clock = SimpleNamespace(now=100)
    monkeypatch.setattr(pauses, "time", SimpleNamespace(monotonic=lambda: clock.now))
    api.refusals["/jobs"] = status, {"Retry-After": "30"}
    async with await api.open() as client:
        for clock.now, left in ((100, 30), (129, 1)):
            with pytest.raises(KubeError) as caught:
                await client.create("/jobs", {})
            assert (caught.value.retry_after, len(api.seen)) == (left, 1)
        await client.replace("/lease", {})
        api.refusals.clear()
        clock.now = 130
        await client.create("/jobs", {})


async def test_an_informer_waits_as_it_is_told(api):
    api.refusals["/jobs"] = 429, {"Retry-After": "1"}
    async with await api.open() as client:
        began = asyncio.get_running_loop().time()
        task = asyncio.create_task(Informer(client, "/jobs", print).run())
        await eventually(lambda: len(api.seen) > 1)
        task.cancel()
    assert asyncio.get_running_loop().time() - began >= 1


@pytest.mark.parametrize(
    ("status", "text", "seconds"),
    [
        (429, "Tue, 01 Jan 2030 00:00:45 GMT", 45),
        (429, "Mon, 01 Jan 2029 00:00:00 GMT", 0),
        (429, "9" * 400, 600),
        (429, "-1", 0),
        (429, "", 0),
        (403, "30", 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_forms_of_retry_after(status, text, seconds):
    headers = {"Retry-After": text, "Date": "Tue, 01 Jan 2030 00:00:00 GMT"}
    assert pauses.retry_after(status, headers) == seconds


@asynccontextmanager
async def tunnel(port, status=200):
    """A proxy that leads to `port` on loopback, whatever it is asked for."""
    heads = []

    async def pump(reader, writer):
        while data := await reader.read(1 << 16):
            writer.write(data)
        writer.close()

    async def serve(reader, writer):
        heads.append((await reader.readuntil(b"\r\n\r\n")).decode())
        writer.write(f"HTTP/1.1 {status} So\r\n\r\n".encode())
        far = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(pump(reader, far[1]), pump(far[0], writer), return_exceptions=True)

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}", heads


async def test_https_proxy_is_used_and_its_password_is_not_shown(api, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "other.test")
    async with tunnel(api.port) as (address, heads):
        monkeypatch.setenv("HTTPS_PROXY", f"http://me:hunter2@{address}")
        async with await api.open(host="api.test") as client:
            await client.get("/")
    assert heads[0].startswith(f"CONNECT api.test:{api.port} ")
    assert ("Proxy-Authorization" in heads[0], "Bearer" in heads[0]) == (True, False)
    async with tunnel(api.port, 407) as (address, _):
        monkeypatch.setenv("HTTPS_PROXY", f"http://me:hunter2@{address}")
        async with await api.open(host="api.test") as client:
            with pytest.raises(KubeError, match=f"proxy http://{address}: it answers 407$"):
                await client.get("/")
    monkeypatch.setenv("HTTPS_PROXY", f"socks5://me:hunter2@{address}")
    with pytest.raises(ConfigError, match="HTTPS_PROXY is not the address of an http"):
        await api.open(host="api.test")


@pytest.mark.parametrize(
    ("host", "no_proxy", "direct"),
    [
        ("localhost:6443", "", True),
        ("127.0.0.2", "", True),
        ("[::1]", "", True),
        ("api.corp.test", "", False),
        ("api.corp.test", "*", True),
        ("api.corp.test", "a.test, CORP.test", True),
        ("api.corp.test", "rp.test", False),
        ("corp.test", "corp.test", True),
        ("corp.test", ".corp.test,*.corp.test", False),
        ("api.corp.test", "*.corp.test", True),
        ("api.corp.test", "corp.test:443", True),
        ("api.corp.test:6443", "corp.test:443", False),
        ("192.0.2.1", "192.0.2.0/24", True),
        ("192.0.2.1", "192.0.2.128/25,2001:db8::/32,,:,/", False),
        ("192.0.2.1:6443", "192.0.2.1:6443", True),
        ("[2001:db8::1]", "2001:db8:0::1", True),
        ("[2001:db8::1]", "[2001:db8::1]:443", True),
    ],
)
def test_no_proxy_reads_as_for_kubectl(host, no_proxy, direct):
    variables = {"HTTPS_PROXY": "proxy.test:3128", "no_proxy": no_proxy}
    proxy = proxy_for(f"https://{host}", None, variables)
    assert (proxy and str(proxy)) == (None if direct else "http://proxy.test:3128")


def test_which_setting_names_the_proxy():
    variables = {"HTTPS_PROXY": "upper", "https_proxy": "lower", "http_proxy": "plain"}
    assert proxy_for("https://api.test", None, variables).host == "upper"
    assert proxy_for("http://api.test", None, variables).host == "plain"
    assert proxy_for("https://api.test", None, {"HTTP_PROXY": "a", "ALL_PROXY": "b"}) is None
    assert proxy_for("https://localhost", "http://own", {"NO_PROXY": "*"}).host == "own"
