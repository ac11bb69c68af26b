"""The hub finds a number of GPUs in as few clusters as it can: here 128, 96 and 64 are free."""

import pytest

from tests.e2e.builders import gang, group, hyperjob, node
from tests.support import until


@pytest.mark.long
def test_200_gpus_go_to_two_clusters(fed):
    job = fed.apply(hyperjob("auto", split=200))
    assert sorted(fed.running(job, pods=25).values()) == ["east", "west"]
    assert len(fed.pods_running()) == 25
    assert fed.finish(job).split_count == 2


@pytest.mark.variant
def test_within_one_domain_they_wait_and_say_why(fed):
    job = fed.apply(gang("narrow", group(split=200), maxDomains=1))
    waiting = fed.waiting(job, "maxDomains")
    assert waiting.never
    assert {reason.cluster for reason in waiting.reasons} == set(fed.members)
    assert any("without maxDomains" in hint for hint in waiting.hints)
    assert fed.created() == []
    fed.apply(gang("narrow", group(split=200), maxDomains=2))
    assert len(fed.running(job, pods=25)) == 2


@pytest.mark.long
def test_what_one_cluster_can_hold_is_not_split(fed):
    for index in range(4):
        fed["west"].create(node(f"extra-{index}"))
    until(lambda: fed.free("west") == 160)
    job = fed.apply(hyperjob("whole", split=160))
    assert fed.running(job, pods=20) == {"whole-g-0": "west"}
