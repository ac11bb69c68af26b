"""Tests exec, port-forward and cp as users run them, on pods that are real processes."""

import asyncio
import fcntl
import io
import json
import os
import re
import select
import signal
import socket
import subprocess
import sys
import termios
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from hyperfed import AsyncClient, AuthError, Client, HyperfedError
from hyperfed_services.runtime.processes import free_port
from tests.e2e import command
from tests.e2e.builders import hyperjob, nodes
from tests.e2e.charted import ChartedSandbox
from tests.e2e.federation import federation
from tests.services.hubs import Hub
from tests.support import eventually, until

pytestmark = pytest.mark.long
MIB = 1 << 20
FIRST, SECOND = "sft-g-0-worker-0", "sft-g-0-worker-1"
ODD = "-odd 'name' $(id) \\n *\n"
ECHO = """
import socketserver, sys
class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        while data := self.request.recv(65536):
            self.request.sendall(data)
class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address, request_queue_size = True, 64
server = Server(("127.0.0.1", int(sys.argv[1])), Echo)
print("listening", flush=True)
server.serve_forever()
"""


class Allowing(ChartedSandbox):
    allow_exec = True


def job(name, *words, pods=1):
    main = {"name": "main", "image": "none", "command": list(words)}
    return hyperjob(name, pods, pod={"containers": [main]})


@pytest.fixture(scope="module")
def fed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sessions")
    with federation(folder, {"west": [nodes(1)]}, sandbox=Allowing, run_commands=True) as running:
        running.start(job("sft", "sleep", "600", pods=2))
        yield running
        assert not running.new_tracebacks()
        assert "Unclosed connection" not in running.box.log("agent/west").read_text()


@pytest.fixture(scope="module")
def api(fed, tmp_path_factory):
    """A hub process without a gateway, so that its sessions pass through the sandbox's."""
    folder, words = tmp_path_factory.mktemp("api"), psutil.Process(fed.box.pid("hub")).cmdline()
    hub = Hub(
        folder,
        *("--only", "api", "--pki-dir", fed.box.folder / "hub" / "pki"),
        *("--audit-log", folder / "audit.log", *words[words.index("--etcd") :]),
    )
    yield hub.start()
    hub.close()
    assert "Traceback" not in hub.log


@pytest.fixture(params=["one process", "separate services"])
def hub(request, fed, api):
    return fed.hub if request.param == "one process" else api.client


def cli(fed, *words):
    return [*command.HYPERFED, "--config", str(fed.box.config), *words]


def shell(hub, script, **options):
    return hub.exec("hj/sft", command=["sh", "-c", script], **options)


def remote(fed, word):
    """The pods' processes that have this argument."""
    processes = psutil.Process(fed.box.pid("standin")).children(recursive=True)
    found = []
    for process in processes:
        try:
            found += [process] * (word in process.cmdline())
        except psutil.Error:
            continue
    return found


def test_arguments_input_output_and_the_exit_code_pass_unchanged(fed):
    data, words = os.urandom(MIB), ["a b", "", "$(HOME)", "-n", "'\"\x1b"]
    script = 'cat; printf "%s|" "$@" $HOSTNAME >&2; exit 7'
    done = subprocess.run(
        cli(fed, "exec", "-i", "sft", "--", "sh", "-c", script, "sh", *words),
        input=data,
        capture_output=True,
    )
    note = f"using pod {FIRST} in west; --pod or --task chooses another\n"
    assert (done.returncode, done.stdout) == (7, data)
    assert done.stderr.decode() == note + "".join(f"{word}|" for word in (*words, FIRST))


@pytest.mark.parametrize("words", [[SECOND], [f"pod/{SECOND}"], ["hj/sft", "--pod", SECOND]])
def test_a_pod_is_chosen_by_its_name(fed, words):
    done = fed.cli("exec", *words, "--", "printenv", "HOSTNAME")
    assert (done.stdout, done.stderr) == (f"{SECOND}\n", "")


def test_a_cluster_shows_that_it_allows_them(fed):
    assert re.search(r"Exec: +allowed", fed.cli("describe", "cluster", "west").stdout)


def test_a_task_of_an_array_is_named_as_in_slurm(fed):
    sweep = job("sweep", "sleep", "600")
    sweep["metadata"]["annotations"] = {"hyperfed.io/array": "3"}
    stored = fed.apply(sweep)
    until(lambda: fed.status(stored).array.running)
    assert "name a task, as sweep_INDEX" in fed.cli("exec", "sweep", "true", status=1).stderr
    done = until(lambda: fed.cli("exec", "sweep_3", "printenv", "HYPERFED_ARRAY_INDEX"))
    assert done.stdout == "3\n"
    fed.hub.delete(stored)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["nobody", "true"], "there is no job or pod nobody in namespace default"),
        (["sft", "--pod", "other", "true"], "has no pod other"),
        (["sft", "--task", "ps", "true"], "has no pod of task ps; it has worker"),
        (["sft", "-c", "side", "true"], "has no container side; it has main"),
        (["sft", "no-such-program"], "no-such-program"),
    ],
)
def test_what_is_missing_is_named(fed, words, said):
    assert said in fed.cli("exec", *words, status=1).stderr


@pytest.mark.parametrize("size", [10, MIB])
def test_no_output_is_lost_of_a_command_that_ends_before_its_input(hub, size):
    """The API server then resets the connection."""
    for _ in range(3):
        with Path("/dev/zero").open("rb") as endless:
            done = shell(hub, f"head -c {size} /dev/zero; exit 3", stdin=endless)
        assert (done.exit_code, len(done.stdout)) == (3, size)


def test_a_slow_reader_gets_all_output(fed):
    class Slow(io.BytesIO):
        def write(self, data):
            time.sleep(0.002)
            return super().write(data)

    for script in ("head -c 8000000", "sleep 0.3; head -c 8000000 /dev/zero"):
        with Path("/dev/zero").open("rb") as endless:
            done = shell(fed.hub, f"{script}; exit 3", stdin=endless, stdout=(out := Slow()))
        assert (done.exit_code, out.tell()) == (3, 8_000_000)
    done = shell(fed.hub, "head -c 8000000 /dev/zero; exit 3", stdin=b"", stdout=(out := Slow()))
    assert (done.exit_code, out.tell()) == (3, 8_000_000)


def test_a_command_that_does_not_read_holds_the_client_back(fed, hub):
    class Endless(io.RawIOBase):
        sent = 0

        def read(self, size):
            self.sent += size
            return bytes(size)

    source = Endless()
    assert shell(hub, "sleep 1.5", stdin=source).exit_code == 0
    assert source.sent < 48 * MIB


async def test_leaving_ends_the_command(fed, api):
    reader, writer = os.pipe()
    async with AsyncClient(api.config) as hub:
        with os.fdopen(reader, "rb", buffering=0) as source, os.fdopen(writer, "wb"):
            running = asyncio.create_task(
                hub.exec("hj/sft", command=["sleep", "601"], stdin=source)
            )
            await eventually(lambda: remote(fed, "601"))
            running.cancel()
            await eventually(lambda: not remote(fed, "601"))


def test_a_session_is_audited_before_it_starts_and_ends_with_its_token(fed, api):
    token = api.client.create_token("alice", {"default": "submitter"})

    def lines():
        found = map(json.loads, (api.folder.parent / "audit.log").read_text().splitlines())
        return [line for line in found if line["caller"] == "token:alice"]

    with Client(replace(api.config, token=token.secret)) as alice, ThreadPoolExecutor() as pool:
        running = pool.submit(alice.exec, "hj/sft", command=["sleep", "602"])
        until(lambda: remote(fed, "602"))
        [line] = lines()
        fields = ("action", "outcome", "name", "cluster", "pod", "command")
        assert [line[f] for f in fields] == [
            "exec",
            "started",
            "sft",
            "west",
            FIRST,
            ["sleep", "602"],
        ]
        assert shell(alice, "exit 4").exit_code == lines()[-1]["exitCode"] == 4
        fed.hub.revoke_token("alice")
        with pytest.raises(AuthError, match="revoked"):
            running.result(30)
    until(lambda: not remote(fed, "602"))


def test_a_command_and_a_forwarded_connection_end_when_their_token_expires(fed):
    port = free_port()
    token, failures = fed.hub.create_token("bob", {"default": "submitter"}, ttl=8), []
    with Client(replace(fed.hub.config, token=token.secret)) as bob, ThreadPoolExecutor() as pool:
        running = pool.submit(bob.exec, "hj/sft", command=[sys.executable, "-c", ECHO, str(port)])
        until(lambda: any(p.net_connections() for p in remote(fed, str(port))))
        with (
            bob.port_forward("hj/sft", port=port, on_error=failures.append) as forward,
            socket.create_connection(("127.0.0.1", forward.port), 30) as connection,
        ):
            connection.sendall(b"x")
            assert connection.recv(1) == b"x"
            with pytest.raises(AuthError, match="expired"):
                running.result(30)
            with pytest.raises(ConnectionResetError):
                connection.recv(1)
            assert "expired" in str(until(lambda: failures)[0])
    until(lambda: not remote(fed, str(port)))


class Window:
    """Runs `hyperfed exec -it` on a pseudo-terminal."""

    def __init__(self, fed):
        self.outer, self.inner = os.openpty()
        termios.tcsetwinsize(self.outer, (30, 100))
        self.before, self._unread = termios.tcgetattr(self.inner), b""
        self.process = subprocess.Popen(
            cli(fed, "exec", "-it", "sft", "--", "sh", "-c", "echo ready; exec sh"),
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.inner),
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        self.shows("ready")

    def type(self, keys):
        os.write(self.outer, keys.encode())

    def shows(self, text):
        while text.encode() not in self._unread:
            assert select.select([self.outer], [], [], 30)[0], self._unread[-500:]
            self._unread += os.read(self.outer, 65536)
        self._unread = self._unread.partition(text.encode())[2]

    def ends(self):
        code = self.process.wait(30)
        assert termios.tcgetattr(self.inner) == self.before
        return code


@pytest.fixture
def window(fed):
    opened = Window(fed)
    yield opened
    opened.process.kill()
    opened.process.wait()
    os.close(opened.outer)
    os.close(opened.inner)


def test_a_terminal_has_the_size_of_the_window_and_gets_ctrl_c(fed, window):
    assert not termios.tcgetattr(window.inner)[3] & (termios.ICANON | termios.ISIG)
    window.type("stty size\r")
    window.shows("30 100")
    termios.tcsetwinsize(window.outer, (40, 120))
    window.type("until stty size | grep 120; do sleep 0.1; done; sleep 603\r")
    window.shows("40 120")
    until(lambda: remote(fed, "603"))
    window.type("\x03")
    until(lambda: not remote(fed, "603"))
    window.type("exit 5\r")
    assert window.ends() == 5


def test_a_command_without_a_terminal_cannot_control_the_users(fed):
    outer, inner = os.openpty()
    script = r"printf '\033]0;a\007\033[31m\303'; sleep 0.1; printf '\251\r'; printf '\233b' >&2"
    words = cli(fed, "exec", FIRST, "--", "sh", "-c", script)
    subprocess.run(words, stdout=inner, stderr=inner, check=True)
    shown = os.read(outer, 1000).decode(errors="backslashreplace")
    assert sorted(shown) == sorted("\ufffd]0;a\ufffd\xe9\r\ufffdb")
    os.close(outer)
    os.close(inner)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_the_terminal_is_restored_after_a_signal(window, number):
    window.process.send_signal(number)
    assert window.ends() == 128 + number


def echoed(port, data):
    with socket.create_connection(("127.0.0.1", port), 30) as connection:
        threading.Thread(target=connection.sendall, args=[data]).start()
        return connection.makefile("rb").read(len(data))


@contextmanager
def forwarding(fed, *words):
    words = cli(fed, "port-forward", *words)
    with subprocess.Popen(
        words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as child:
        try:
            yield child
        finally:
            child.terminate()


def test_ports_carry_many_connections_and_follow_the_job(fed):
    port, closed = free_port(), free_port()
    stored = fed.start(job("server", sys.executable, "-c", ECHO, str(port)))
    until(lambda: list(fed.hub.logs(stored)))
    with forwarding(fed, "server", f":{port}", f":{closed}") as child:
        lines = (child.stdout.readline() for _ in range(2))
        local, useless = (int(re.search(r"127.0.0.1:(\d+)", line)[1]) for line in lines)
        blocks = [os.urandom(100_000) for _ in range(16)]
        with ThreadPoolExecutor(len(blocks)) as pool:
            assert list(pool.map(lambda data: echoed(local, data), blocks)) == blocks
        with socket.create_connection(("127.0.0.1", local), 30) as half:
            half.sendall(b"all")
            half.shutdown(socket.SHUT_WR)
            assert half.makefile("rb").read() == b"all"
        with pytest.raises(ConnectionError):
            echoed(useless, b"x")
        assert str(closed) in child.stderr.readline()

        fed.hub.suspend(stored)
        until(lambda: not remote(fed, str(port)))
        fed.hub.resume(stored)
        fed.running(stored)
        until(lambda: list(fed.hub.logs(stored)))
        assert echoed(local, b"again") == b"again"
    fed.hub.delete(stored)


def contents(folder):
    paths = folder.rglob("*")
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in paths}


def test_files_and_folders_are_copied_both_ways(fed, tmp_path):
    (source := tmp_path / "data" / ODD).mkdir(parents=True)
    (source / ODD).write_bytes(os.urandom(3 * MIB))
    (source / ".hidden").touch(0o755)
    source, back = source.parent, tmp_path / "back"
    fed.cli("cp", source, "sft:copy")
    (source / "later").write_text("1")
    (source / "link").symlink_to("later")
    fed.cli("cp", f"{source}/.", "default/sft:copy")
    (source / "link").unlink()
    assert "left out 'link'" in fed.cli("cp", "hj/sft:copy", back).stderr
    assert contents(back) == contents(source)
    assert os.access(back / ODD / ".hidden", os.X_OK)

    fed.cli("cp", source / ODD / ODD, f"{FIRST}:.")
    fed.cli("cp", f"sft:{ODD}", tmp_path)
    assert (tmp_path / ODD).read_bytes() == (source / ODD / ODD).read_bytes()
    fed.cli("cp", "sft:copy/link", tmp_path / "renamed")
    assert (tmp_path / "renamed").read_text() == "1"
    assert "no such file" in fed.cli("cp", "sft:absent", tmp_path / "x", status=1).stderr
    assert "No such file" in fed.cli("cp", source, "sft:absent/x", status=1).stderr
    assert not list(tmp_path.glob(".hyperfed*"))
    assert b".hyperfed" not in shell(fed.hub, "find .").stdout


def test_a_copy_whose_window_is_closed_leaves_nothing(fed, tmp_path):
    with (tmp_path / "large").open("wb") as large:
        large.truncate(4000 * MIB)
    with subprocess.Popen(cli(fed, "cp", f"{FIRST}:{large.name}", tmp_path / "copy")) as child:
        until(lambda: list(tmp_path.glob(".hyperfed*/*/large")))
        child.send_signal(signal.SIGHUP)
    assert [path.name for path in tmp_path.iterdir()] == ["large"]


def test_a_lost_agent_is_an_error_and_leaves_no_part_of_a_file(fed, api, window, tmp_path):
    for name in ("down", "up"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "kept").write_text("old")
    with (tmp_path / "large").open("wb") as large:
        large.truncate(4000 * MIB)
    # The sandbox's pods see this machine's files.
    with ThreadPoolExecutor() as pool:
        running = [
            pool.submit(
                copy, "hj/sft", source=str(tmp_path / "large"), destination=f"{tmp_path}/{to}/kept"
            )
            for copy, to in ((api.client.copy_from_pod, "down"), (fed.hub.copy_to_pod, "up"))
        ]
        until(lambda: len([p for p in tmp_path.glob("*/.hyperfed*/**/*") if p.is_file()]) == 2)
        fed.box.kill("agent/west")
        for each in running:
            with pytest.raises(HyperfedError, match="agent of west"):
                each.result(30)
    assert window.ends() == 1
    assert contents(tmp_path / "down") == {"kept": b"old"}
    assert (tmp_path / "up" / "kept").read_text() == "old"
    fed.box.start("agent/west")
    until(lambda: fed.cli("exec", "sft", "true"))


def test_a_lost_node_is_never_a_success(fed):
    """This ends every pod, so it comes last."""
    reader, writer = os.pipe()
    with (
        os.fdopen(reader, "rb", buffering=0) as pipe,
        os.fdopen(writer, "wb"),
        ThreadPoolExecutor() as pool,
    ):
        running = [
            pool.submit(fed.hub.exec, "hj/sft", command=["sleep", seconds], stdin=source)
            for seconds, source in (("604", None), ("605", pipe))
        ]
        until(lambda: remote(fed, "604") and remote(fed, "605"))
        fed.box.kill("standin")
        for each in running:
            with pytest.raises(HyperfedError):
                each.result(30)
