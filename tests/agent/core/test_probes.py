"""Tests which pods the core probes, in virtual time, and what real servers on loopback answer."""

import asyncio
import socket

import pytest

from hyperfed.v1 import member_pb2 as pb
from hyperfed_agent import prober
from hyperfed_agent.core.model import Probe
from hyperfed_agent.core.pods.probes import BATCH
from hyperfed_agent.core.requests import Reply
from hyperfed_agent.core.workqueue import PROBERS
from tests.agent.objects import CREATE, REMOVE, Work

HTTP = pb.Probe(id="p", task="worker", port=8080, path="/ready")
REFUSED = "connection refused"


def started(bench, name="j", pods=2, probe=HTTP):
    work = Work(name)
    work.manifest["spec"]["tasks"][0]["replicas"] = pods
    bench.stalled.add("probe")
    bench.orders(work.order(CREATE, probes=[probe]))
    return work


def run_pods(bench, work, *indexes):
    return [bench.pod(work, i, status={"podIP": f"10.0.0.{i + 1}"}) for i in indexes]


def answer(bench, failures=()):
    """Returns the addresses of the oldest probe in flight."""
    lock, request = bench.in_flight.pop(0)
    body = {name: dict(failures).get(ip, "") for name, ip in request.body.items()}
    bench.core.replied(lock, Reply(200, body), bench.now)
    bench.settle()
    return list(request.body.values())


def said(bench, work):
    return dict(bench.hub.child(work).probes).get("p")


def test_every_pod_must_pass_and_none_is_asked_again_once_it_has(bench):
    work = started(bench)
    run_pods(bench, work, 0)
    assert not bench.sent("probe")
    run_pods(bench, work, 1)
    assert answer(bench, {"10.0.0.2": REFUSED}) == ["10.0.0.1", "10.0.0.2"]
    assert (said(bench, work), bench.in_flight) == (f"pod j-worker-1: {REFUSED}", [])
    bench.advance(1)
    assert answer(bench) == ["10.0.0.2"]
    bench.advance(3600)
    bench.phase(work, "Completed")
    assert (said(bench, work), len(bench.sent("probe"))) == ("", 2)


def test_a_lasting_failure_is_tried_every_five_seconds_and_reported_once(bench):
    work = started(bench, pods=1)
    run_pods(bench, work, 0)
    answer(bench, {"10.0.0.1": REFUSED})
    reports = len(bench.hub.parts)
    for _ in range(100):
        bench.advance(1)
        if bench.in_flight:
            answer(bench, {"10.0.0.1": REFUSED})
    assert 20 <= len(bench.sent("probe")) <= 30
    assert len(bench.hub.parts) == reports


def test_the_pods_of_another_job_or_task_are_left_alone(bench):
    other = Work("other")
    bench.orders(other.order(CREATE))
    run_pods(bench, other, 5, 6)
    work = started(bench, pods=1)
    bench.pod(work, 7, status={"podIP": "10.0.0.8"}, labels={"volcano.sh/task-spec": "ps"})
    run_pods(bench, work, 0)
    assert (answer(bench), bench.in_flight) == (["10.0.0.1"], [])


def test_an_answer_from_the_address_of_a_pod_that_went_is_no_pass(bench):
    work = started(bench, pods=1)
    [pod] = run_pods(bench, work, 0)
    bench.delete(pod)
    answer(bench)
    assert said(bench, work) is None
    bench.pod(work, 0, status={"podIP": "10.0.0.9"})
    assert answer(bench) == ["10.0.0.9"]
    assert said(bench, work) == ""


@pytest.mark.parametrize(
    ("ip", "why"),
    [
        ("", "has no IP address"),
        ("pod.example", "has no IP address"),
        ("0.0.0.0", "0.0.0.0 is no pod's address"),
        ("fe80::1", "fe80::1 is no pod's address"),
    ],
)
def test_only_an_address_that_a_pod_can_have_is_tried(bench, ip, why):
    work = started(bench, pods=1)
    bench.pod(work, 0, status={"podIP": ip})
    assert (said(bench, work), bench.sent("probe")) == (f"pod j-worker-0: {why}", [])


@pytest.mark.parametrize(("port", "tried"), [(8080, True), (9090, False)])
def test_on_the_nodes_network_only_a_declared_port_is_tried(bench, port, tried):
    work = started(bench, pods=1)
    pod = bench.objects[bench.pod(work, 0, "Pending")]
    pod["spec"]["hostNetwork"] = True
    pod["spec"]["containers"][0]["ports"] = [{"containerPort": port}]
    bench.put(pod | {"status": {"phase": "Running", "podIP": "10.0.0.1"}})
    assert bool(bench.sent("probe")) == tried
    assert tried or "declares no TCP port 8080" in said(bench, work)


def test_a_large_job_goes_in_batches(bench):
    work = started(bench, pods=2 * BATCH + 1)
    run_pods(bench, work, *range(2 * BATCH + 1))
    assert [len(answer(bench)) for _ in range(2)] == [BATCH, BATCH]
    assert said(bench, work) is None
    assert (len(answer(bench)), said(bench, work)) == (1, "")


def test_silent_pods_hold_up_neither_other_work_nor_their_own_removal(bench):
    works = [started(bench, f"j{n}", pods=1) for n in range(PROBERS + 1)]
    for work in works:
        run_pods(bench, work, 0)
    assert len(bench.in_flight) == PROBERS
    bench.orders(Work("next").order(CREATE), works[0].order(REMOVE))
    assert Work("next").ref in bench.objects
    assert works[0].ref not in bench.objects
    answer(bench)
    assert bench.in_flight[-1].request.ref == works[-1].ref


@pytest.fixture
async def serve():
    """Starts a server that gives every request this answer. Returns its port and the requests."""
    servers = []

    async def start(response):
        requests = []

        async def handle(reader, writer):
            requests.append((await reader.read(4096)).decode())
            writer.write(response)
            await reader.read()
            writer.close()

        servers.append(await asyncio.start_server(handle, "127.0.0.1", 0))
        return servers[-1].sockets[0].getsockname()[1], requests

    yield start
    for server in servers:
        server.close()


async def failure(port, path="", header=("", "")):
    probe = Probe("p", "", port, path, *header)
    return (await prober.probe_pods(probe, {"pod": "127.0.0.1"}))["pod"]


@pytest.mark.parametrize(
    ("response", "why"),
    [
        (b"HTTP/1.1 204 No Content\r\n\r\n", ""),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9999999999\r\n\r\nwithout end", ""),
        (b"HTTP/1.1 503 private words\r\nContent-Length: 0\r\n\r\n", "answered 503"),
        (b"private words\r\n\r\n", "gave no HTTP answer"),
    ],
)
async def test_only_the_status_counts(serve, response, why):
    port, requests = await serve(response)
    assert await failure(port, "/ready?deep=1", ("X-Token", "t")) == why
    assert requests[0].startswith("GET /ready?deep=1 HTTP/1.1\r\n")
    assert "\r\nX-Token: t\r\n" in requests[0]


async def test_no_redirect_proxy_or_path_leads_elsewhere(serve, monkeypatch):
    elsewhere, strays = await serve(b"HTTP/1.1 204 No Content\r\n\r\n")
    url = f"http://127.0.0.1:{elsewhere}/"
    port, requests = await serve(f"HTTP/1.1 302 Found\r\nLocation: {url}\r\n\r\n".encode())
    monkeypatch.setenv("http_proxy", url)
    monkeypatch.setenv("no_proxy", "")
    for path in ("/", f"//127.0.0.1:{elsewhere}/", f"@127.0.0.1:{elsewhere}/"):
        assert await failure(port, path) == "answered 302, and a probe follows no redirect"
    assert (len(requests), strays) == (3, [])


async def test_tcp_needs_only_a_connection_and_http_times_out(serve, monkeypatch):
    port, _ = await serve(b"")
    assert await failure(port) == ""
    monkeypatch.setattr(prober, "TIMEOUT_SECONDS", 0.1)
    assert await failure(port, "/") == "no answer in 0.1 s"


@pytest.mark.parametrize("path", ["", "/"])
async def test_a_closed_port(path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert await failure(closed.getsockname()[1], path) == REFUSED
