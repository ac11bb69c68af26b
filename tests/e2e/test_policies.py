"""Tests propagation and override policies, judged by what the members get."""

from collections import Counter

import pytest

from hyperfed.errors import InvalidError
from tests.e2e.builders import IMAGE, hyperjob, override, propagation, vcjob

DUPLICATED = {"replicaSchedulingType": "Duplicated"}


def divided(**weights):
    shares = [{"targetCluster": {"clusterNames": [c]}, "weight": w} for c, w in weights.items()]
    return {
        "replicaSchedulingType": "Divided",
        "replicaDivisionPreference": "Weighted",
        "weightPreference": {"staticWeightList": shares},
    }


def images(fed):
    return Counter(
        (member.name, pod["spec"]["containers"][0]["image"])
        for member in fed.members.values()
        for pod in member.list("Pod")
    )


def test_divided_by_weight(fed):
    job = vcjob("shared", 6)
    policy = propagation(job, ["west", "east"], replicaScheduling=divided(west=2, east=1))
    stored = fed.apply(policy, job)
    fed.running(stored, pods=6)
    assert images(fed) == {("west", IMAGE): 4, ("east", IMAGE): 2}
    assert fed.finish(stored).succeeded == 6


def test_duplicated_with_another_registry_in_one_cluster(fed):
    job = vcjob("copies", 2)
    mirror = [{"component": "Registry", "operator": "replace", "value": "mirror.example"}]
    stored = fed.apply(
        propagation(job, ["east", "north"], replicaScheduling=DUPLICATED),
        override(job, "north", imageOverrider=mirror),
        job,
    )
    fed.running(stored, pods=4)
    assert images(fed) == {("east", IMAGE): 2, ("north", "mirror.example/train:1"): 2}
    assert fed.finish(stored).succeeded == 4


@pytest.mark.variant
def test_a_policy_that_drops_a_cluster_moves_nothing_that_runs(fed):
    job = hyperjob("stays")
    stored = fed.start(propagation(job, ["west"]), job)
    pods = fed.pods_running()
    fed.apply(propagation(job, ["east"]))
    grown = fed.apply(hyperjob("stays", children=2))
    assert fed.running(grown, pods=2) == {"stays-g-0": "west", "stays-g-1": "east"}
    assert fed.pods_running("stays-g-0") == pods
    fed.finish(stored)


@pytest.mark.variant
def test_bad_policies_and_overrides_are_refused_and_change_nothing(fed):
    job = vcjob("steady", 2)
    policy = fed.apply(propagation(job, ["north"]))
    fed.start(job)
    pods = fed.pods_running()
    sideways = propagation(job, ["east"], replicaScheduling={"replicaSchedulingType": "Sideways"})
    assert "replicaSchedulingType" in fed.cli("apply", given=[sideways], status=1).stderr
    nowhere = [{"path": "/spec/tasks/7/replicas", "operator": "replace", "value": 1}]
    with pytest.raises(InvalidError, match="/spec/tasks/7"):
        fed.apply(propagation(job, ["north", "east"]), override(job, "north", plaintext=nowhere))
    with pytest.raises(InvalidError, match="100"):
        fed.apply(hyperjob("uneven", split=100))
    fed.settle()
    assert fed.hub.get(policy).spec == policy.spec
    assert fed.hub.list("overridepolicy") == fed.hub.list("hyperjob") == []
    assert fed.pods_running() == fed.pods_ever() == pods
