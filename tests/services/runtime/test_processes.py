import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

from hyperfed.errors import HyperfedError
from hyperfed_services.runtime.processes import free_port, spawn
from hyperfed_services.runtime.programs import find_programs
from hyperfed_services.store.local_etcd import LocalEtcd
from tests.support import until

PARENT = """
import sys
from hyperfed_services.runtime import processes
processes._TETHER = f"import sys; sys.platform = {sys.argv[1]!r}" + processes._TETHER
print(processes.spawn(["sleep", "300"], detach=sys.argv[2] == "True").pid, flush=True)
input()
"""


def dead(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def orphan(platform, detach):
    command = [sys.executable, "-c", PARENT, platform, str(detach)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        until(lambda: child.name() == "sleep")
        parent.kill()
    return child


def test_ports_are_free_distinct_and_not_ephemeral():
    ports = [free_port() for _ in range(500)]
    assert len(set(ports)) == 500
    socket.create_server(("127.0.0.1", ports[-1])).close()
    if (limits := Path("/proc/sys/net/ipv4/ip_local_port_range")).exists():
        low, high = map(int, limits.read_text().split())
        assert high - low > 50_000 or not any(low <= port <= high for port in ports)


@pytest.mark.parametrize("platform", dict.fromkeys([sys.platform, "darwin"]))
def test_a_child_dies_with_its_killed_parent(platform):
    child = orphan(platform, detach=False)
    assert until(lambda: dead(child))


def test_a_detached_child_outlives_its_parent():
    child = orphan(sys.platform, detach=True)
    try:
        assert not dead(child)
    finally:
        child.kill()


def test_a_child_outlives_the_thread_that_asked_for_it_in_a_session_of_its_own():
    children = []

    def start():
        children.append(spawn(["sleep", "300"]))
        until(lambda: psutil.Process(children[0].pid).name() == "sleep")

    thread = threading.Thread(target=start)
    thread.start()
    thread.join()
    until(lambda: thread.native_id not in [t.id for t in psutil.Process().threads()])
    [child] = children
    assert os.getsid(child.pid) == child.pid
    child.terminate()
    assert child.wait() == -signal.SIGTERM


def test_a_missing_program_is_named(tmp_path):
    assert spawn([tmp_path / "absent"], log=tmp_path / "log").wait() == 1
    assert "can't run" in (tmp_path / "log").read_text()
    with pytest.raises(HyperfedError, match=r"can't run .*absent"):
        spawn([tmp_path / "absent"], detach=True)


def test_a_local_etcd_wants_a_certificate_and_keeps_its_data_on_new_ports(tmp_path):
    program = find_programs("etcdctl")["etcdctl"]

    def ask(etcd, *words, known=True):
        tls = etcd.client_tls
        flags = [f"--endpoints={etcd.endpoint}", f"--cacert={tls.ca}", "--command-timeout=1s"]
        flags += [f"--cert={tls.cert}", f"--key={tls.key}"] * known
        return subprocess.run([program, *flags, *words], capture_output=True, text=True).stdout

    first = LocalEtcd(tmp_path)
    server = spawn(first.command(), log=tmp_path / "log")
    try:
        until(lambda: ask(first, "put", "key", "value"))
        assert not ask(first, "get", "key", known=False)
        server.kill()
        server.wait()
        second = LocalEtcd(tmp_path)
        server = spawn(second.command(), log=tmp_path / "log")
        assert second.endpoint != first.endpoint
        assert until(lambda: ask(second, "get", "key")).split() == ["key", "value"]
    finally:
        server.kill()
        server.wait()


def test_a_port_that_another_process_was_given_is_not_given_again():
    port = free_port()
    code = (
        "import sys; from hyperfed_services.runtime.processes import _claim; sys.exit(_claim(%d))"
    )
    assert subprocess.run([sys.executable, "-c", code % port]).returncode == 0
    assert subprocess.run([sys.executable, "-c", code % 1]).returncode == 1
