"""Tests exec, port-forward, init containers and volumes, with a real API server and kubectl."""

import asyncio
import hashlib
import os
import socket
import subprocess
import sys
import termios
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from hyperfed.fleet import Fleet
from hyperfed.kube import KubeClient, KubeError, pod_exec, pod_port_forward, pod_streams
from hyperfed_sandbox import Sandbox
from hyperfed_sandbox.members import local_members
from hyperfed_services.runtime.processes import free_port
from hyperfed_services.runtime.programs import find_programs
from tests.e2e.builders import nodes
from tests.e2e.member import Member
from tests.support import eventually, until

pytestmark = pytest.mark.long
MIB = 1 << 20
WORK = {"workingDir": "/work/src", "volumeMounts": [{"name": "work", "mountPath": "/work"}]}
ECHO = """
import socket, sys
server = socket.create_server(("127.0.0.1", int(sys.argv[1])))
print("listening", flush=True)
while True:
    with server.accept()[0] as client:
        while data := client.recv(65536):
            client.sendall(data)
"""


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exec")
    fleet = Fleet.model_validate({"clusters": [{"name": "a", "nodes": [nodes(1)]}]})
    with local_members(folder, fleet, run_commands=True):
        yield Sandbox(folder)
    assert "Traceback" not in Sandbox(folder).log("standin").read_text()


@pytest.fixture(scope="module")
def member(box):
    with closing(Member("a", box.kubeconfig("a"), box.folder)) as opened:
        yield opened


@pytest.fixture(scope="module")
def port(member):
    """That of an echo server in the pod `p`, which most tests share."""
    port = free_port()
    main = {"command": [sys.executable, "-c", ECHO, str(port)], **WORK}
    start(member, "p", main | {"env": [{"name": "WORD", "value": "hello"}]})
    until(lambda: member.get("Pod", "p")["status"]["phase"] == "Running")
    until(lambda: member.kubectl("logs", "p"))
    return port


@pytest.fixture
async def kube(box, port):
    async with await KubeClient.open(box.kubeconfig("a")) as client:
        yield client


@pytest.fixture
def kubectl(box, port):
    program = find_programs("kubectl")["kubectl"]
    return [program, "--kubeconfig", box.kubeconfig("a"), "--cache-dir", box.folder / "cache"]


def start(member, name, main, **spec):
    spec = {"nodeName": "a-0", "restartPolicy": "Never", **spec}
    spec |= {"containers": [{"name": "main", "image": "none", **main}]}
    spec |= {"volumes": [{"name": "work", "emptyDir": {}}]}
    member.create({"kind": "Pod", "metadata": {"name": name}, "spec": spec})


async def run(kube, *command, pod="p", stdin=None, container=""):
    options = {"stdin": bool(stdin), "container": container}
    async with pod_exec(kube, "default", pod, command, **options) as process:
        return await process.communicate(stdin)


async def chunks(data):
    yield data


@pytest.mark.parametrize("version", [5, 4])
async def test_a_command_has_its_arguments_environment_and_exit_code(kube, monkeypatch, version):
    monkeypatch.setattr(pod_streams, "_V5", f"v{version}.channel.k8s.io")
    words = ["a b", "", "$(WORD)", "+&=;%41#é\n'\"", "x" * 12_000]
    script = 'printf "%s|" "$@"; echo $WORD ${PWD##*/} >&2; exit 7'
    printed = "".join(f"{word}|" for word in words).encode()
    assert await run(kube, "sh", "-c", script, "sh", *words) == (7, printed, b"hello src\n")


async def test_large_streams_pass_both_ways_in_little_memory(box, kube):
    processes = [psutil.Process(), psutil.Process(box.pid("standin"))]
    before, block, growth = [p.memory_info().rss for p in processes], os.urandom(MIB), []
    sent, received = hashlib.sha256(), hashlib.sha256()

    async def send():
        for _ in range(200):
            sent.update(block)
            assert await process.write(block)
            growth.extend(p.memory_info().rss - b for p, b in zip(processes, before, strict=True))
        await process.close_stdin()

    async with pod_exec(kube, "default", "p", ["cat"], stdin=True) as process:
        sending = asyncio.create_task(send())
        # Nothing is read for a while, so the writer has to wait.
        await asyncio.wait([sending], timeout=1)
        assert len(growth) < 200
        async for _, data in process.output():
            received.update(data)
        await sending
    assert (process.exit_code, received.digest()) == (0, sent.digest())
    assert max(growth) < 20 * MIB


async def test_a_terminal_is_resized_and_takes_ctrl_c(kube):
    script = 'until [ "$(stty size)" = "30 100" ]; do sleep 0.02; done; echo sized >&2; exec cat'
    async with pod_exec(kube, "default", "p", ["sh", "-c", script], stdin=True, tty=True) as shell:
        await shell.resize(100, 30)
        async for stream, data in shell.output():
            if stream == "stdout" and b"sized" in data:
                await shell.write(b"\x03")
    assert shell.exit_code == 130


async def test_a_command_ends_with_its_connection(kube):
    command = ["sh", "-c", "setsid sleep 600 & echo $!; wait"]
    async with pod_exec(kube, "default", "p", command) as process:
        pid = int((await anext(process.output())).data)
    await eventually(lambda: not psutil.pid_exists(pid))


async def test_refusals_name_their_cause(member, kube):
    start(member, "simulated", {})
    for options, message in [
        ({"pod": "none"}, 'pods "none" not found'),
        ({"container": "other"}, "container other is not valid"),
        ({}, '"no-such-program": executable file not found'),
    ]:
        with pytest.raises(KubeError, match=message):
            await run(kube, "no-such-program", **options)
    with pytest.raises(KubeError, match=r"--run-commands.*has no command"):
        await run(kube, "true", pod="simulated")
    with pytest.raises(KubeError, match=r"--run-commands.*has no command"):
        async with pod_port_forward(kube, "default", "simulated", 80):
            pass


async def test_only_a_pods_own_ports_are_reached(kube, port):
    async with pod_port_forward(kube, "default", "p", port) as connection:
        await connection.write(b"ping")
        assert await connection.read() == b"ping"
    with socket.create_server(("127.0.0.1", 0)) as ours:
        async with pod_port_forward(kube, "default", "p", ours.getsockname()[1]) as connection:
            with pytest.raises(KubeError, match="nothing in the pod listens"):
                await connection.read()


async def test_what_is_written_last_reaches_the_port(kube):
    script = (
        "import socket; s = socket.create_server(('127.0.0.1', 0)); "
        "print(s.getsockname()[1], flush=True); print(len(s.accept()[0].makefile('rb').read()))"
    )
    async with pod_exec(kube, "default", "p", [sys.executable, "-c", script]) as server:
        port = int((await anext(server.output())).data)
        async with pod_port_forward(kube, "default", "p", port) as connection:
            await connection.write(b"last")
        assert (await server.communicate()).stdout.strip() == b"4"


async def test_an_init_container_fills_a_volume_that_outlasts_a_restart(member, kube):
    def status():
        return member.get("Pod", "w")["status"]

    waiting = "echo >> inits; until [ -e ready ]; do sleep 0.02; done"
    init = {"name": "init", "image": "none", "command": ["sh", "-c", waiting], **WORK}
    script = "[ -e again ] || { touch again; exit 1; }; cat data inits; pwd; exec sleep 600"
    main = {"command": ["sh", "-c", script], **WORK}
    start(member, "w", main, initContainers=[init], restartPolicy="OnFailure")
    until(
        lambda: (
            "running" in status()["initContainerStatuses"][0]["state"]
            if "startTime" in status()
            else None
        )
    )
    assert status()["phase"] == "Pending"
    with pytest.raises(KubeError, match="waiting to start: PodInitializing"):
        await kube.tail("/api/v1/namespaces/default/pods/w/log", {"container": "main"})
    with pytest.raises(KubeError, match=r'container not found \("main"\)'):
        await run(kube, "true", pod="w", container="main")
    filling = ("sh", "-c", "cat > data; touch ready; sleep 600")
    assert (await run(kube, *filling, pod="w", container="init", stdin=chunks(b"sent")))[0] == 137
    until(lambda: status()["containerStatuses"][0]["restartCount"])
    data, folder = until(
        lambda: (words := member.kubectl("logs", "w").split("\n"))[1:-1] and words[:-1]
    )
    assert (data, Path(folder, "inits").read_text()) == ("sent", "\n")
    member.delete("Pod", "w")
    until(lambda: not Path(folder).parents[2].exists())


@pytest.mark.parametrize("websockets", ["true", "false"])
def test_kubectl_copies_files(kubectl, tmp_path, websockets):
    env = os.environ | {"KUBECTL_REMOTE_COMMAND_WEBSOCKETS": websockets}
    (tmp_path / "there").write_bytes(data := os.urandom(MIB))
    for ends in (("there", f"p:{websockets}"), (f"p:{websockets}", "back")):
        subprocess.run([*kubectl, "cp", *ends], cwd=tmp_path, env=env, check=True, timeout=60)
    assert (tmp_path / "back").read_bytes() == data


def test_kubectl_opens_a_terminal(kubectl):
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (31, 101))
    script = 'until [ "$(stty size)" = "31 101" ]; do sleep 0.02; done; echo go; read n; exit $n'
    command = [*kubectl, "exec", "-it", "p", "--", "sh", "-c", script]
    with (
        subprocess.Popen(command, stdin=theirs, stdout=theirs) as process,
        os.fdopen(ours, "r+b", 0) as tty,
    ):
        os.close(theirs)
        assert tty.readline().strip() == b"go"
        tty.write(b"5\r")
        assert process.wait(60) == 5


def test_kubectl_forwards_a_port(kubectl, port):
    command = [
        *kubectl,
        "port-forward",
        "--address=127.0.0.1",
        "p",
        f"{(local := free_port())}:{port}",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert b"Forwarding from" in process.stdout.readline()
            for data in (b"one", b"two" * 10_000):
                with socket.create_connection(("127.0.0.1", local)) as client:
                    client.sendall(data)
                    client.shutdown(socket.SHUT_WR)
                    assert client.makefile("rb").read() == data
        finally:
            process.kill()
