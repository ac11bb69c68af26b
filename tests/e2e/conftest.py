"""Starts the federation that most tests share, and resets it after each test."""

import pytest

from tests.e2e.builders import AMD, ASCEND, nodes
from tests.e2e.federation import federation

CLUSTERS = {
    "west": [nodes(16), nodes(1, AMD)],
    "east": [nodes(12), nodes(1, ASCEND)],
    "north": [nodes(8), nodes(4, AMD, used={AMD: "6"})],
}
"""128, 96 and 64 NVIDIA GPUs. Other tenants leave 2 AMD GPUs free on each such node of north."""
GANGS = {"volcano": "west", "scheduler-plugins": "east", "scheduler-plugins-legacy": "north"}


@pytest.fixture(scope="package")
def shared_federation(tmp_path_factory):
    with federation(tmp_path_factory.mktemp("federation"), CLUSTERS, gangs=GANGS) as running:
        yield running


@pytest.fixture
def fed(shared_federation):
    yield shared_federation
    shared_federation.reset()
    assert not shared_federation.new_tracebacks()
