"""Provides fixtures for tests with several hubs, and a scripted agent that moves between them."""

import secrets
import subprocess
import time
from contextlib import contextmanager

import pytest

from hyperfed.v1 import gateway_pb2 as pb
from tests.services.agents import ScriptedAgent
from tests.services.hubs import COMMAND
from tests.services.replicas import Quorum, Replicas
from tests.support import until

__all__ = ["hubs", "quorum", "roamer"]


class _Overheard:
    def __init__(self, call, renewed):
        self._call, self._renewed, self.cancel = call, renewed, call.cancel

    def __iter__(self):
        for response in self._call:
            if response.HasField("heartbeat"):
                self._renewed[response.heartbeat.sequence] = response.heartbeat.renews_lease
            yield response


class RoamingAgent(ScriptedAgent):
    """It also notes which echoes renewed its lease."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.renewed = {}

    def move_to(self, hub, **options):
        self.hub = hub
        return self.connect(**options)

    def renews(self):
        sequence = secrets.randbits(60)
        self.send(heartbeat=pb.Heartbeat(sequence=sequence))
        until(lambda: sequence in self.renewed or self.error)
        assert not self.error, self.error
        return self.renewed[sequence]

    def _read(self):
        self._call = _Overheard(self._call, self.renewed)
        super()._read()


@pytest.fixture(scope="module")
def quorum(tmp_path_factory):
    with Quorum(tmp_path_factory.mktemp("quorum")) as etcd:
        yield etcd


@pytest.fixture
def hubs(quorum, tmp_path):
    """No hub yet, on an empty etcd. The test fails if one logs a traceback."""
    quorum.heal().empty()
    with Replicas(tmp_path, quorum) as replicas:
        yield replicas
    for hub in replicas.all:
        assert "Traceback" not in hub.log, hub.log


@pytest.fixture
def roamer():
    """`roamer(hub, "west")` gives an agent that has joined, and is not yet connected."""
    agents = []

    def make(hub, name, **options):
        agents.append(RoamingAgent(hub, name, **options))
        return agents[-1]

    yield make
    for agent in agents:
        agent.close()


def hyperfed(*words):
    command = [*COMMAND, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=90, check=False)


@contextmanager
def within(seconds, what):
    """Prints the time, which `pytest -s` shows."""
    started = time.monotonic()
    yield
    took = time.monotonic() - started
    print(f"\n{what}: {took:.1f} s")
    assert took < seconds, f"{what} took {took:.1f} s"
