"""Tests the life of the `hyperfed hub` process and its own etcd."""

import signal
import subprocess

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from hyperfed_services.runtime.processes import free_port
from tests.services.hubs import COMMAND, alive
from tests.services.objects import config_map, job, names
from tests.support import until


def run_hub(folder, address):
    command = [*COMMAND, "hub", "--data-dir", folder, "--listen", address]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)


def test_its_etcd_comes_back_after_sigkill(hub, client, member):
    west = member("west")
    client.apply(config_map())
    first = hub.etcd
    first.kill()
    until(lambda: hub.etcd not in (None, first))
    client.wait(*client.apply(job()), condition="Running", timeout=30)
    assert (names(client.list("cm")), west.error) == (["settings"], None)
    check = health_pb2_grpc.HealthStub(hub.channel).Check
    serving = health_pb2.HealthCheckResponse.SERVING
    until(lambda: check(health_pb2.HealthCheckRequest()).status == serving)


@pytest.mark.parametrize(
    ("how", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 0), (signal.SIGKILL, -9)]
)
def test_it_stops_with_its_etcd_and_starts_with_its_data(hub, client, member, how, status):
    west = member("west")
    [llm] = client.apply(job())
    client.wait(llm, condition="Running", timeout=30)
    events, etcd, config = client.watch("hj"), hub.etcd, hub.config
    next(events)
    assert hub.stop(how) == status
    assert not alive(etcd)
    assert "Traceback" not in hub.log
    assert hub.start().config == config
    west.connect().ready().finish()
    [child] = client.wait(llm, timeout=30).status.children
    assert (child.attempt, child.succeeded) == (1, 1)


def test_a_second_hub_gets_neither_the_folder_nor_the_port(hub, client, tmp_path):
    same_folder = run_hub(hub.folder, f"127.0.0.1:{free_port()}")
    same_port = run_hub(tmp_path / "second", hub.address)
    assert (same_folder.returncode, same_port.returncode) == (1, 1)
    assert same_folder.stderr == f"error: another hub is running on {hub.folder}\n"
    assert same_port.stderr == f"error: can't listen on {hub.address}; is it in use?\n"
    assert names(client.apply(config_map())) == ["settings"]
