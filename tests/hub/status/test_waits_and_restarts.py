"""A status and its record say since when a job waits, and what went wrong while it ran."""

from dataclasses import replace

import pytest

from hyperfed_hub.model.history import waiting_since
from hyperfed_hub.model.reports import AttemptId
from tests.hub import builders as b
from tests.hub.world import World


@pytest.mark.parametrize("nodes", [0, 1])
def test_a_wait_begins_when_the_job_is_resumed(nodes):
    world = World(b.job(), a=nodes)
    world.apply(b.annotated(b.job(), suspend="true"))
    assert not world.status()["gang"]["minAvailableBreached"]
    world.configure("a", unschedulable=True)
    world.wait(100)
    world.apply(b.job())
    resumed = world.now
    world.restart()
    world.wait(100)
    assert (world.phase(), waiting_since(0, world.placement())) == ("Pending", resumed)


def test_a_wait_begins_when_the_job_loses_its_cluster():
    world = World(b.job(), a=1)
    world.wait(100)
    world.configure("a", draining=True)
    world.settle()
    drained = world.now
    world.wait(100)
    assert (world.phase(), waiting_since(0, world.placement())) == ("Pending", drained)


def test_restarts_in_a_member_stay_counted_when_their_pod_has_gone():
    world = World(b.job(), a=1)
    [child] = world.placement().children.values()
    reports, id_ = world.state.members["a"].children, AttemptId(world.uids["job"], child.key, 1)
    for reported in (3, 0):
        reports[id_] = replace(reports[id_], restarts=reported)
        assert world.status()["children"][0]["restarts"] == 3
