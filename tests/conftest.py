"""Tests run in groups, side by side. Those of a group share servers that are slow to start."""

import gc
import os

import pytest

pytest.register_assert_rewrite(
    "tests.deploy.releases",
    "tests.e2e.command",
    "tests.e2e.federation",
    "tests.e2e.gangs",
    "tests.e2e.member",
)

# The Go servers share a few cores with many other processes. With one thread each and fewer
# garbage collections they use a quarter less CPU time, for half as much memory again.
os.environ.setdefault("GOMAXPROCS", "1")
os.environ.setdefault("GOGC", "300")
gc.set_threshold(20_000)

# These start federations of their own.
_BESIDE_THE_FEDERATION = ("test_cluster_loss", "test_demo", "test_lost_database")
# The longest come first, so that the short ones even out the end.
_FIRST = ("e2e", "services", "own federations", "agent", "cli")


def _group(path):
    folder = path.parent.name
    return "own federations" if path.stem in _BESIDE_THE_FEDERATION and folder == "e2e" else folder


def _rank(item):
    group = _group(item.path)
    return _FIRST.index(group) if group in _FIRST else len(_FIRST)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        items.sort(key=_rank)
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group(item.path)))
