"""Tests links that drop, clusters that die, and a hub that is away longer than every timeout."""

import pytest

from hyperfed.pods import REQUIRED
from hyperfed_sandbox.standin.node.kubelet import STOP_SECONDS
from tests.e2e.builders import gang, group, hyperjob, propagation, tuned
from tests.e2e.member import attempt
from tests.support import throughout, until

TIMEOUT = 2
BRIEF = {"terminationGracePeriodSeconds": 1}

pytestmark = pytest.mark.long


def on_loss(mode, job):
    return tuned(job, on_cluster_loss=mode, cluster_loss_timeout=f"{TIMEOUT}s")


def start_in_north(fed, mode, **options):
    """The tightest fit is north, and west is the only other choice."""
    job = fed.apply(on_loss(mode, hyperjob("train", 2, on=("north", "west"), **options)))
    assert fed.running(job) == {"train-g-0": "north"}
    return job


def reaches_west(fed, job):
    until(lambda: fed.status(job).children[0].cluster == "west")
    fed.running(job)
    assert [attempt(vcjob) for _, vcjob in fed.jobs_ever("train-g-0")] == [2, 1]


def test_a_stream_that_drops_for_5_s_restarts_nothing(fed):
    with fed.link("north") as link:
        job = fed.start(tuned(hyperjob("train", 2, on="north"), termination_delay="1s"))
        pods = fed.pods_running()
        link.cut()
        fed.child(job, "train-g-0", "Unknown")
        throughout(lambda: fed.pods_running() == pods, 5)
        assert fed.status(job).children[0].report_age_seconds >= 5
        link.mend()
        fed.running(job)
        fed.settle()
    assert fed.pods_ever() == pods


def test_twenty_jobs_go_on_while_the_hub_is_down_for_longer_than_every_timeout(fed):
    timers = {"termination_delay": "1s", "on_cluster_loss": "Failover"}
    timers |= {"cluster_loss_timeout": f"{TIMEOUT}s", "start_timeout": "8s"}
    jobs = fed.hub.apply(*(tuned(hyperjob(f"j{n}", 1), **timers) for n in range(20)))
    for job in jobs:
        fed.running(job)
    pods = fed.pods_running()

    fed.box.kill("hub")
    throughout(lambda: fed.pods_running() == pods, 9)
    fed.revive()
    throughout(lambda: fed.pods_running() == pods, 2 * TIMEOUT)
    fed.settle()
    assert len(pods) == 20
    assert fed.pods_ever() == pods


def test_a_pinned_job_with_failover_says_that_it_has_nowhere_to_go_and_goes_on(fed):
    job = fed.start(on_loss("Failover", hyperjob("train", 2, on="north")))
    pods = fed.pods_running()
    fed.box.kill("agent/north")
    fed.waiting(job, "nowhere to go")
    fed.revive()
    fed.running(job)
    fed.settle()
    assert fed.status(job).waiting is None
    assert fed.pods_running() == fed.pods_ever() == pods


def test_a_job_fails_over_although_the_hub_restarts_during_the_timeout(fed):
    job = start_in_north(fed, "Failover")
    fed.box.kill("agent/north")
    fed.box.kill("hub")
    fed.box.start("hub")
    reaches_west(fed, job)

    fed.revive()
    until(lambda: fed.holders("Job", "train-g-0") == {"west"})
    [container] = fed["west"].pods("train-g-0")[0]["spec"]["containers"]
    assert {"name": "HYPERFED_ATTEMPT", "value": "2"} in container["env"]


def test_a_policy_fails_a_job_over_when_the_agent_has_lost_its_api_server(fed):
    manifest = tuned(hyperjob("train", 2), cluster_loss_timeout=f"{TIMEOUT}s")
    policy = propagation(manifest, ["north", "west"])
    policy["spec"]["failover"] = {"cluster": {}}
    job = fed.start(policy, manifest)
    fed.box.kill("member/north")
    until(lambda: fed.hub.get("cluster", "north").status.phase == "Degraded")
    assert "can't read the API server" in fed.cli("describe", "cluster", "north").stdout
    until(lambda: fed.status(job).children[0].cluster == "west")
    fed.running(job)


@pytest.mark.parametrize("fault", ["cut", "swallow"])
def test_under_fence_the_new_copy_starts_after_the_old_has_stopped(fed, fault):
    with fed.link("north") as link:
        job = start_in_north(fed, "Fence", pod=BRIEF, marks={STOP_SECONDS: "1"})
        getattr(link, fault)()

        def moved():
            new = fed["west"].get("Job", "train-g-0")
            if new and fed["north"].pods("train-g-0"):
                pytest.fail("two copies overlap")
            return new

        until(moved)
        reaches_west(fed, job)


def test_only_the_dead_node_is_avoided(fed):
    tolerant = {"tolerations": [{"operator": "Exists"}]}
    job = fed.start(tuned(hyperjob("train", on="north", pod=tolerant), termination_delay="1s"))
    north = fed["north"]
    node = north.get("Pod", "train-g-0-worker-0")["spec"]["nodeName"]
    try:
        north.set_ready(node, False)
        until(lambda: fed.status(job).children[0].attempt == 2)
        fed.running(job)
        pod = north.get("Pod", "train-g-0-worker-0")["spec"]
        [term] = pod["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"]
        assert term["matchFields"] == [
            {"key": "metadata.name", "operator": "NotIn", "values": [node]}
        ]
        assert pod["nodeName"] != node
    finally:
        north.set_ready(node, True)


def test_a_pod_that_cannot_be_forced_is_named_and_the_gang_restarts_elsewhere(fed):
    job = fed.apply(tuned(hyperjob("train", 2, on=("north", "west")), termination_delay="1s"))
    fed.running(job)
    north, pod = fed["north"], "train-g-0-worker-1"
    node = north.get("Pod", pod)["spec"]["nodeName"]
    north.patch("Pod", pod, {"metadata": {"finalizers": ["example.com/hold"]}})
    try:
        north.set_ready(node, False)
        reaches_west(fed, job)
        assert pod in fed.cli("describe", "hj", "train").stdout
        assert north.get("Pod", pod)
        assert fed.free("north") == 56
    finally:
        north.patch("Pod", pod, {"metadata": {"finalizers": None}})
        north.set_ready(node, True)


def test_evicting_a_silent_cluster_moves_a_job_that_would_wait(fed):
    job = start_in_north(fed, "Wait")
    fed.box.kill("agent/north")
    fed.child(job, "train-g-0", "Unknown")
    throughout(lambda: fed.created() == ["north"], 2 * TIMEOUT)
    fed.cli("cluster", "evict", "north")
    reaches_west(fed, job)


def test_a_no_execute_taint_moves_what_does_not_tolerate_it(fed):
    tolerant = hyperjob("tolerant", 1)
    toleration = {"key": "repair", "operator": "Exists"}
    fed.start(propagation(tolerant, ["north"], clusterTolerations=[toleration]), tolerant)
    pods = fed.pods_running()
    job = start_in_north(fed, "Wait")
    fed.cli("cluster", "taint", "north", "repair:NoExecute")
    reaches_west(fed, job)
    assert fed.pods_running("tolerant-g-0") == pods


def test_removing_a_dead_cluster_lists_its_jobs_and_needs_force(fed):
    names = ["one", "two", "three"]
    jobs = [fed.start(gang(name, group(on=("north", "west")))) for name in names]
    fed.box.kill("agent/north")
    refusal = fed.cli("cluster", "remove", "north", status=1).stderr
    assert all(f"{name}-g-0" in refusal for name in names)
    try:
        done = fed.cli("cluster", "remove", "north", "--force")
        assert all(f"{name}-g-0" in done.stdout + done.stderr for name in names)
        for job in jobs:
            until(lambda job=job: fed.status(job).children[0].cluster == "west")
    finally:
        fed.rejoin("north")
    # Should it come back after all, the copies that were replaced go.
    until(lambda: all(fed.holders("Job", f"{name}-g-0") == {"west"} for name in names))
