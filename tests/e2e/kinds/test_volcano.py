"""Tests what depends most on how Volcano behaves. `make test-volcano` runs it on the real one."""

import pytest

from tests.e2e.builders import (
    GPU,
    gang,
    group,
    hyperjob,
    manifest,
    nodes,
    priority_class,
    queue,
    vcjob,
)
from tests.e2e.federation import federation
from tests.e2e.member import attempt, uid
from tests.support import ROOT, until

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def shared_federation(tmp_path_factory):
    clusters = {"west": [nodes(16)], "east": [nodes(16)]}
    with federation(tmp_path_factory.mktemp("volcano"), clusters) as running:
        yield running


def in_west(job):
    job["metadata"]["annotations"] = {"hyperfed.io/cluster-names": "west"}
    return job


def guaranteed(name, gpus, **spec):
    amounts = {"guarantee": {"resource": {GPU: gpus}}, "deserved": {GPU: gpus}}
    return manifest("scheduling.volcano.sh/v1beta1", "Queue", name, spec=amounts | spec)


def command(member, job, action):
    """Send what `vcctl job suspend` and `vcctl job resume` send."""
    theirs = member.get("Job", job)
    target = {"apiVersion": theirs["apiVersion"], "kind": "Job", "name": job, "uid": uid(theirs)}
    body = manifest("bus.volcano.sh/v1alpha1", "Command", action.lower(), action=action)
    path = "/apis/bus.volcano.sh/v1alpha1/namespaces/default/commands"
    status, answer = member.request("POST", path, body | {"target": target})
    assert status == 201, answer


def warnings_of(status):
    return [event.message for event in status.events if event.type == "Warning"]


@pytest.mark.parametrize(
    ("path", "pods"), [("cli/hyperfed_cli/demo.yaml", 256), ("examples/large-job.yaml", 25)]
)
def test_an_example_that_needs_both_clusters_completes(fed, path, pods):
    fed.cli("apply", "-f", ROOT / path)
    fed.cli("wait", "hj/pretrain", "--for=condition=Completed", "--timeout=180s")
    status = fed.hub.get("hyperjob", "pretrain").status
    assert sorted(fed.created()) == ["east", "west"]
    assert sum(child.succeeded for child in status.children) == len(fed.pods_ever()) == pods


def test_a_split_job_completes_in_a_queue_that_only_the_hub_has(fed):
    # The second round finds the queue's name, and the job's, just used.
    for rounds in (1, 2):
        job = fed.apply(queue("research", 256), hyperjob("split", split=200, queue="research"))
        assert sorted(fed.running(job, pods=25).values()) == ["east", "west"]
        for member in fed.members.values():
            assert member.get("Queue", "research")["status"]["state"] == "Open"
        assert warnings_of(fed.finish(job)) == []
        assert len(fed.pods_ever()) == 25 * rounds
        fed.hub.delete(job)
    until(lambda: not fed.holders("Queue", "research"))


def test_a_guarantee_at_the_hub_withholds_nothing_from_a_members_other_tenants(fed):
    west = fed["west"]
    wide = guaranteed("wide", 128, capability={GPU: 256})
    fed.start(wide, hyperjob("small", on="west", queue="wide"))
    assert not {"capability", "deserved"} & west.get("Queue", "wide")["spec"].keys()
    west.create(vcjob("theirs", 15))
    until(lambda: len(fed.pods_running("theirs")) == 15)


def test_a_job_runs_in_a_members_own_queue_with_a_guarantee_and_leaves_it_as_it_was(fed):
    west = fed["west"]
    own = west.create(guaranteed("own", 64))
    until(lambda: west.get("Queue", "own").get("status", {}).get("state") == "Open")
    job = fed.apply(hyperjob("guest", 12, queue="own"))
    assert fed.running(job) == {"guest-g-0": "west"}
    fed.finish(job)
    fed.hub.delete(job)
    fed.settle()
    after = west.get("Queue", "own")
    assert (uid(after), after["spec"]["guarantee"]) == (uid(own), own["spec"]["guarantee"])


def test_a_job_of_higher_priority_takes_a_full_cluster_and_gives_it_back(fed):
    west = fed["west"]
    fed.apply(priority_class("low", 10), priority_class("high", 1000))
    low = fed.start(hyperjob("low", 16, on="west", priorityClassName="low"))
    high = fed.start(hyperjob("high", 16, on="west", priorityClassName="high"))
    assert west.get("PriorityClass", "high")["value"] == 1000
    assert west.get("Job", "high-g-0")["spec"]["priorityClassName"] == "high"
    assert fed.pods_running() == fed.pods_ever("high-g-0")
    fed.finish(high)
    fed.running(low)
    assert [attempt(copy) for _, copy in fed.jobs_ever("low-g-0")] == [1, 2]
    fed.finish(low)


@pytest.mark.parametrize("spec", [{}, {"priorityClassName": "high"}], ids=["plain", "priority"])
def test_a_vcjob_grows_and_shrinks_in_place(fed, spec):
    job = fed.start(priority_class("high", 1000), vcjob("resize", 2, each=1, **spec))
    first = fed.pods_running()
    fed.running(fed.apply(vcjob("resize", 4, each=1, **spec)), pods=4)
    assert fed.pods_running() > first
    fed.running(fed.apply(vcjob("resize", 2, each=1, **spec)), pods=2)
    until(lambda: fed.pods_running() == first)
    assert warnings_of(fed.finish(job)) == []
    assert (len(fed.created()), len(fed.pods_ever())) == (1, 4)


def test_a_job_aborted_in_its_member_is_suspended_until_it_is_resumed_there(fed):
    job = fed.start(in_west(vcjob("paused", 2)))
    command(fed["west"], "paused", "AbortJob")
    fed.reaches(job, "Suspended")
    until(lambda: fed["west"].phase("paused") == "Aborted" and not fed.pods_running())
    command(fed["west"], "paused", "ResumeJob")
    fed.finish(job)
    assert (fed.created(), len(fed.pods_ever())) == (["west"], 4)


def test_a_job_suspended_at_the_hub_spends_none_of_its_retries(fed):
    job = fed.start(in_west(vcjob("paused", 16, maxRetry=1)))
    for _ in range(2):
        fed.hub.suspend(job)
        fed.reaches(job, "Suspended")
        until(lambda: not fed.holders("Job", "paused") and fed.free("west") == 128)
        fed.hub.resume(job)
        fed.running(job)
    fed.finish(job)
    assert len(fed.pods_ever()) == 48


def test_a_job_deleted_and_applied_at_once_starts_afresh_under_its_name(fed):
    again = in_west(vcjob("again", 16, plugins={"svc": [], "env": [], "ssh": []}))
    job = fed.start(again)
    for _ in range(3):
        old = fed.pods_running()
        fed.hub.delete(job)
        job = fed.start(again)
        assert len(fed.pods_running() - old) == 16
    assert warnings_of(fed.finish(job)) == []
    assert len(fed.created()) == 4


def test_volcanos_own_restart_is_no_new_attempt(fed):
    policies = [{"event": "PodFailed", "action": "RestartJob"}]
    job = fed.start(in_west(vcjob("retried", 2, policies=policies)))
    old = fed.pods_running()
    failed = {"sandbox.hyperfed.io/run-seconds": "0", "sandbox.hyperfed.io/exit-code": "1"}
    fed["west"].patch("Pod", "retried-worker-0", {"metadata": {"annotations": failed}})
    until(lambda: len(fed.pods_running() - old) == 2)
    [child] = fed.finish(job).children
    assert (child.attempt, fed.created()) == (1, ["west"])


SIZES = {"ones": (32, 1), "twos": (16, 2), "fours": (8, 4), "eights": (4, 8)}
"""Pods, and the GPUs of each, for 128 in all. Small pods that are spread leave no whole node."""


@pytest.mark.parametrize("way", ["together", "in turn", "as one gang"])
def test_a_cluster_is_packed_to_its_last_gpu(fed, way):
    groups = [group(name, pods, each=each, on="west") for name, (pods, each) in SIZES.items()]
    if way == "as one gang":
        jobs = [fed.apply(gang("all", *groups))]
    elif way == "together":
        jobs = fed.hub.apply(*(gang(one["name"], one) for one in groups))
    else:
        jobs = [fed.start(gang(one["name"], one)) for one in groups]
    for job in jobs:
        fed.running(job)
    until(lambda: fed.free("west") == 0)
    late = fed.apply(hyperjob("late", each=1, on="west"))
    fed.waiting(late, GPU)
    assert len(fed.pods_ever()) == 60
    for job in (*jobs, late):
        assert warnings_of(fed.finish(job)) == []
