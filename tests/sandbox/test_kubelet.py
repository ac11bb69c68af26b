from ipaddress import ip_address, ip_network

import pytest

from hyperfed_sandbox.standin.node.kubelet import (
    EXIT_CODE,
    READY,
    RUN_SECONDS,
    STOP_SECONDS,
    Command,
    sync_pod,
)
from hyperfed_sandbox.standin.objects import condition, is_ready
from hyperfed_sandbox.standin.plan import Write
from tests.sandbox.builders import node, pod_spec
from tests.sandbox.cluster import Cluster


def running(marks, host=None, **fields):
    cluster = Cluster(host or node("n"))
    spec = pod_spec(nodeName="n", **fields)
    cluster.add("Pod", {"metadata": {"name": "p", "annotations": marks}, "spec": spec})
    return cluster.run()


def phase(cluster):
    return cluster.pods["p"]["status"]["phase"]


def container(cluster):
    return cluster.pods["p"]["status"]["containerStatuses"][0]


def test_a_pod_keeps_its_loopback_address():
    cluster = running({}, restartPolicy="Never")
    address = cluster.pods["p"]["status"]["podIP"]
    assert ip_address(address) in ip_network("127.128.0.0/9")
    assert (phase(cluster.run(5)), cluster.pods["p"]["status"]["podIP"]) == ("Succeeded", address)


@pytest.mark.parametrize(
    ("policy", "code", "expected", "restarts"),
    [
        ("Never", 0, "Succeeded", 0),
        ("Never", 7, "Failed", 0),
        ("OnFailure", 0, "Succeeded", 0),
        ("OnFailure", 7, "Running", 1),
        ("Always", 0, "Running", 1),
    ],
)
def test_the_restart_policy_applies_to_an_exit(policy, code, expected, restarts):
    cluster = running({EXIT_CODE: str(code)}, restartPolicy=policy).run(5)
    assert (phase(cluster), container(cluster)["restartCount"]) == (expected, restarts)
    state = container(cluster)["lastState" if restarts else "state"]
    assert state["terminated"]["exitCode"] == code


@pytest.mark.parametrize(("text", "seconds"), [("0.5", 0.5), ("soon", 5), ("nan", 5), ("-1", 5)])
def test_a_pod_runs_for_its_seconds_or_else_five(text, seconds):
    cluster = running({RUN_SECONDS: text})
    assert phase(cluster.run(seconds - 0.125)) == "Running"
    assert phase(cluster.run(0.125)) == "Succeeded"


def test_a_crash_loop_backs_off_for_ever_longer():
    cluster = running({RUN_SECONDS: "0", EXIT_CODE: "1"}, restartPolicy="Always")
    for restarts, backoff in enumerate([10, 20, 40, 80, 160, 300, 300], start=1):
        assert container(cluster.run(backoff - 1))["restartCount"] == restarts
        assert container(cluster)["state"]["waiting"]["reason"] == "CrashLoopBackOff"
        assert (phase(cluster), is_ready(cluster.pods["p"])) == ("Running", False)
        cluster.run(1)


def test_readiness_follows_its_annotation():
    cluster = running({READY: "false"})
    assert (phase(cluster), is_ready(cluster.pods["p"])) == ("Running", False)
    assert is_ready(cluster.mark("p", {READY: "true"}).pods["p"])


@pytest.mark.parametrize(("stop", "takes"), [("4", 4), ("inf", 30)])
def test_stopping_takes_its_time_within_the_grace_period(stop, takes):
    cluster = running({STOP_SECONDS: stop}).evict("p")
    assert phase(cluster.run(takes)) == "Running"
    assert not cluster.run(1).pods


def test_nothing_happens_on_a_node_that_is_not_ready():
    cluster = running({}, node("n", ready=False))
    assert phase(cluster.evict("p").run(1000)) == "Pending"
    cluster.objects["Node"]["n"] = node("n")
    assert not cluster.run().pods


def test_init_containers_are_done_and_sidecars_run():
    containers = [{"name": "init"}, {"name": "sidecar", "restartPolicy": "Always"}]
    statuses = running({}, initContainers=containers).pods["p"]["status"]["initContainerStatuses"]
    assert [list(status["state"]) for status in statuses] == [["terminated"], ["running"]]


def initializing(policy):
    """A pod whose commands really run. The function takes the exit code of what runs in it."""
    cluster = Cluster(node("n"))
    inits = [{"name": "a"}, {"name": "sidecar", "restartPolicy": "Always"}, {"name": "b"}]
    spec = pod_spec(nodeName="n", restartPolicy=policy, initContainers=inits)
    cluster.add("Pod", {"metadata": {"name": "p"}, "spec": spec})

    def step(code=None):
        cluster.now += 1
        cluster.carry_out(sync_pod(cluster.pods["p"], node("n"), cluster.now, Command(code)))
        status = cluster.pods["p"]["status"]
        both = status["initContainerStatuses"] + status["containerStatuses"]
        states = (f"{next(iter(c['state']))}/{c['restartCount']}" for c in both)
        return " ".join([status["phase"], *states])

    return cluster, step


def test_real_init_containers_run_in_turn_and_only_once():
    cluster, step = initializing("Always")
    assert step() == step() == "Pending running/0 waiting/0 waiting/0 waiting/0"
    assert container(cluster)["state"] == {"waiting": {"reason": "PodInitializing"}}
    assert condition(cluster.pods["p"], "Initialized")["status"] == "False"
    assert not is_ready(cluster.pods["p"])
    assert step(0) == "Pending terminated/0 running/0 running/0 waiting/0"
    assert step(1) == "Pending terminated/0 running/0 running/1 waiting/0"
    assert step(1) == step() == "Pending terminated/0 running/0 waiting/1 waiting/0"
    cluster.now += 10
    assert step() == "Pending terminated/0 running/0 running/2 waiting/0"
    assert step(0) == "Running terminated/0 running/0 terminated/2 running/0"
    assert is_ready(cluster.pods["p"])
    assert step(1) == "Running terminated/0 running/0 terminated/2 running/1"


@pytest.mark.parametrize(("policy", "code"), [("Never", 3), ("Always", 0)])
def test_a_pod_fails_with_its_init_container_or_if_deleted_meanwhile(policy, code):
    cluster, step = initializing(policy)
    step()
    if not code:
        cluster.write(Write("delete", "Pod", cluster.pods["p"]))
    assert step(code) == "Failed terminated/0 waiting/0 waiting/0 waiting/0"
