"""Work goes where its pods fit, whole or not at all, and says why when it waits."""

import json

import pytest

from tests.e2e.builders import AMD, ASCEND, gang, group, hyperjob, manifest, tenant_pod, vcjob
from tests.support import until


@pytest.mark.variant
def test_a_plain_vcjob_runs_whole_in_one_cluster(fed):
    job = vcjob("plain", 10, seconds=0)
    assert fed.cli("apply", given=[job], process=True).stdout == "vcjob/plain created\n"
    fed.cli("wait", "vcjob/plain", "--for=condition=Completed", "--timeout=60s", process=True)
    assert fed.cli("apply", given=[job]).stdout == "vcjob/plain unchanged\n"
    status = json.loads(fed.cli("get", "vcjob", "plain", "-o", "json").stdout)["status"]
    assert (status["state"]["phase"], status["succeeded"]) == ("Completed", 10)
    assert fed.created("plain") == ["east"]


def test_a_job_waits_with_a_reason_for_each_cluster_and_starts_when_room_appears(fed):
    blocker = fed.start(hyperjob("blocker", 10, on="west"))
    job = fed.apply(hyperjob("big", 10, on=["west", "north"]))
    waiting = fed.waiting(job, "no room now")
    reasons = {reason.cluster: reason for reason in waiting.reasons}
    assert {name: r.never for name, r in reasons.items()} == {
        "west": False,
        "east": True,
        "north": True,
    }
    assert "48 free" in reasons["west"].message
    assert "clusterNames" in reasons["east"].message
    assert "64 free" in reasons["north"].message
    described = fed.cli("describe", "hj", "big").stdout
    assert all(reason.message in described for reason in waiting.reasons)
    assert fed.created("big-g-0") == []
    fed.finish(blocker)
    assert fed.running(job) == {"big-g-0": "west"}


@pytest.mark.variant
def test_a_gang_that_does_not_fit_holds_nothing(fed):
    first, second = (fed.apply(hyperjob(name, 9, children=2)) for name in ("first", "second"))
    assert set(fed.running(first).values()) == {"west", "east"}
    fed.waiting(second, "no room now")
    assert len(fed.created()) == 2
    fed.hub.delete(first)
    assert set(fed.running(second).values()) == {"west", "east"}


def test_other_tenants_pods_take_room_until_they_go(fed):
    fed["north"].create(tenant_pod("theirs", "north-0", gpus=1))
    until(lambda: fed.free("north") == 63)
    job = fed.apply(hyperjob("all", 8, on="north"))
    fed.waiting(job, "room for 7 of the 8 pods")
    fed["north"].delete("Pod", "theirs")
    assert fed.running(job) == {"all-g-0": "north"}


@pytest.mark.long
def test_free_gpus_scattered_over_nodes_do_not_hold_a_large_pod(fed):
    assert fed.free("north", AMD) == fed.free("west", AMD) == 8
    assert fed.running(fed.apply(hyperjob("one", resource=AMD))) == {"one-g-0": "west"}
    fed.waiting(fed.apply(hyperjob("two", resource=AMD)), "the most free is 2")
    small = fed.apply(hyperjob("small", 4, each=2, resource=AMD))
    assert fed.running(small) == {"small-g-0": "north"}


def test_one_job_mixes_nvidia_amd_and_ascend(fed):
    groups = group("nvidia"), group("amd", resource=AMD), group("ascend", resource=ASCEND)
    job = fed.apply(gang("mixed", *groups))
    clusters = fed.running(job)
    assert (clusters["mixed-amd-0"], clusters["mixed-ascend-0"]) == ("west", "east")
    until(lambda: fed.free("west", AMD) == fed.free("east", ASCEND) == 0)
    assert [rolled.succeeded for rolled in fed.finish(job).replicated_jobs_status] == [1, 1, 1]


@pytest.mark.variant
def test_the_members_own_reason_for_a_pending_job_shows_on_the_hub(fed):
    fed["north"].refuse_pods("north is closed")
    job = fed.apply(hyperjob("stuck", on="north"))
    until(lambda: "north is closed" in fed.status(job).children[0].message)
    assert "north is closed" in fed.cli("describe", "hj/stuck").stdout


def test_a_gang_that_a_members_quota_would_cut_in_half_waits_with_the_numbers(fed):
    north = fed["north"]
    north.create(manifest("v1", "ResourceQuota", "one", spec={"hard": {"pods": "1"}}))
    until(lambda: north.get("ResourceQuota", "one")["status"].get("used"))
    # A shape of its own, since the agent takes a known one's word until pods fail to come.
    job = fed.apply(hyperjob("halved", 2, on="north", marks={"shape": "halved"}))
    fed.waiting(job, "ResourceQuota one: requested: pods=2, used: pods=0, limited: pods=1")
    assert fed.created() == []


def test_a_gang_of_which_one_member_refuses_a_part_creates_nothing(fed):
    fed["east"].refuse("whole-b-0", "east is closed to this")
    job = fed.apply(gang("whole", group("a", on="west"), group("b", on="east")))
    fed.waiting(job, "east is closed to this")
    fed.settle()
    assert fed.created() == []
    fed["east"].admit("whole-b-0")
    assert fed.running(job) == {"whole-a-0": "west", "whole-b-0": "east"}
