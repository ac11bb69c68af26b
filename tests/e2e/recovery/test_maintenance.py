"""Tests cordoning, draining and uncordoning a cluster."""

import pytest

from tests.e2e.builders import gang, group, hyperjob
from tests.support import until


@pytest.mark.variant
def test_a_cordoned_cluster_keeps_its_work_and_takes_no_more(fed):
    fed.start(hyperjob("old", on="north"))
    pods = fed.pods_running()
    fed.cli("cluster", "cordon", "north")
    pinned = fed.apply(hyperjob("pinned", on="north"))
    fed.waiting(pinned, "cordoned")
    assert fed.running(fed.apply(hyperjob("free", on=["north", "west"]))) == {"free-g-0": "west"}
    assert fed.created("pinned-g-0") == []
    fed.cli("cluster", "uncordon", "north")
    assert fed.running(pinned) == {"pinned-g-0": "north"}
    assert fed.pods_running("old-g-0") == pods


def test_draining_moves_what_can_move_and_leaves_no_gang_in_part(fed):
    mobile = fed.start(hyperjob("mobile", on=["north", "east"]))
    bound = fed.start(gang("bound", group("a", on="north"), group("b", on="west")))
    assert fed.cli("cluster", "drain", "north").stdout == "cluster/north drained\n"
    assert fed["north"].list("Job") == fed["north"].list("Pod") == []
    assert fed.running(mobile) == {"mobile-g-0": "east"}
    fed.waiting(bound, "drain")
    until(lambda: fed["west"].list("Pod") == [])
    fed.cli("cluster", "uncordon", "north")
    assert fed.running(bound) == {"bound-a-0": "north", "bound-b-0": "west"}
    assert fed.created("mobile-g-0") == ["east", "north"]
