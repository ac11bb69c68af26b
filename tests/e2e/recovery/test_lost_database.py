"""A hub whose database is empty or old stops nothing, and lists what it doesn't know."""

import pytest

from tests.e2e.builders import hyperjob, manifest
from tests.support import until

hub_restarts = pytest.mark.parametrize("hub_restarts", [True, False], ids=["new hub", "same hub"])


def strays(fed):
    return {(stray.cluster, stray.name, stray.phase) for stray in fed.hub.strays()}


@hub_restarts
def test_an_empty_database(fed, hub_restarts):
    settings = manifest("v1", "ConfigMap", "kept", data={"rate": "3"})
    volumes = {"volumes": [{"name": "settings", "configMap": {"name": "kept"}}]}
    fed.start(settings, hyperjob("orphan", 2, on="north", pod=volumes))
    pods = fed.pods_running()
    if hub_restarts:
        fed.box.kill("hub")
    fed.replace_store()
    fed.revive()
    # A hub that kept running shows the old clusters until it notices.
    unconfirmed = [{"unconfirmed": True}] * len(fed.members)
    until(lambda: [cluster.spec for cluster in fed.hub.list("cluster")] == unconfirmed)
    fed.confirm_clusters()
    until(lambda: strays(fed) == {("north", "orphan-g-0", "Running")})
    fed.settle()
    assert fed.hub.list("hyperjob") == []
    assert fed.pods_running() == fed.pods_ever() == pods
    assert fed.holders("ConfigMap", "kept") == {"north"}
    assert fed.free("north") == 48


@hub_restarts
@pytest.mark.long
def test_an_older_database(fed, tmp_path, hub_restarts):
    known = fed.start(hyperjob("known", on="north"))
    ends = fed.start(hyperjob("ends", on="north"))
    fed.back_up_store(tmp_path / "backup")
    fed.start(hyperjob("later", on="east"))
    fed.finish(ends)
    fed.hub.delete(ends)
    until(lambda: not fed.holders("Job", "ends-g-0"))
    pods = fed.pods_running()
    if hub_restarts:
        fed.box.kill("hub")
    fed.replace_store(tmp_path / "backup")
    fed.revive()
    until(lambda: strays(fed) == {("east", "later-g-0", "Running")})
    fed.settle()
    assert fed.pods_running() == pods
    fed.finish(known)
    assert sorted(fed.created()) == ["east", "north", "north"]
