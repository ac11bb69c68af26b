from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hyperfed.pods import HOSTNAME, PREFERRED, REQUIRED
from hyperfed_sandbox.standin.node.kubelet import RUN_SECONDS, STOP_SECONDS
from hyperfed_sandbox.standin.objects import condition
from tests.sandbox.builders import GPU, node, pod_spec, task, vcjob
from tests.sandbox.cluster import Cluster

TAINT = {"key": "team", "value": "a", "effect": "NoSchedule"}
ZONE_A = {"matchExpressions": [{"key": "zone", "operator": "In", "values": ["a"]}]}
IN_ZONE_A = {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [ZONE_A]}}}
SIBLINGS = {"matchLabels": {"volcano.sh/job-name": "j"}}
APART = {"podAntiAffinity": {REQUIRED: [{"topologyKey": HOSTNAME, "labelSelector": SIBLINGS}]}}


def requesting(gpus):
    spec = pod_spec(gpus)
    spec["containers"][0]["resources"]["requests"] = {GPU: str(gpus)}
    return spec


@pytest.mark.parametrize(
    ("host", "fields", "objection"),
    [
        (node("n"), {}, None),
        (node("n", 1), {}, f"1 Insufficient {GPU}"),
        (node("n", resources={"cpu": "1500m"}), {}, "1 Insufficient cpu"),
        (node("n", resources={"pods": "1"}), {}, "pod number exceeded"),
        (node("n", unschedulable=True), {}, "were unschedulable"),
        (node("n", ready=False), {}, "were not ready"),
        (node("n", taints=[TAINT]), {}, "untolerated taint {team: a}"),
        (node("n", taints=[TAINT]), {"tolerations": [TAINT]}, None),
        (node("n"), {"nodeSelector": {"zone": "a"}}, "2 node(s) didn't match"),
        (node("n"), {"affinity": IN_ZONE_A}, "2 node(s) didn't match"),
        (node("n", labels={"zone": "a"}), {"affinity": IN_ZONE_A}, None),
        (node("n"), {"affinity": APART}, "anti-affinity"),
    ],
)
def test_a_gang_of_two_is_bound_whole_or_says_why_not(host, fields, objection):
    elsewhere = node("far", taints=[{"key": "far", "effect": "NoExecute"}])
    cluster = Cluster(host, elsewhere).submit(vcjob(task(spec=pod_spec(**fields))))
    assert list(cluster.bound().values()) == ([] if objection else ["n", "n"])
    if objection:
        assert objection in condition(cluster.group, "Unschedulable")["message"]
        assert all(condition(p, "PodScheduled")["status"] == "False" for p in cluster.pods.values())


def test_pods_spread_and_leave_no_room_for_a_large_one():
    cluster = Cluster().submit(vcjob(task(replicas=8), name="small"))
    assert Counter(cluster.bound().values()) == {"n0": 4, "n1": 4}
    assert cluster.submit(vcjob(task(replicas=1, spec=pod_spec(8)))).phases == ["Pending"]


@pytest.mark.parametrize(
    ("part", "key"), [("matchFields", "metadata.name"), ("matchExpressions", HOSTNAME)]
)
def test_a_preference_packs_pods_until_its_node_is_full(part, key):
    term = {"weight": 100, "preference": {part: [{"key": key, "operator": "In", "values": ["n1"]}]}}
    spec = pod_spec(affinity={"nodeAffinity": {PREFERRED: [term]}})
    cluster = Cluster().submit(vcjob(task(replicas=9, spec=spec)))
    assert Counter(cluster.bound().values()) == {"n0": 1, "n1": 8}


def test_a_bound_pod_keeps_away_those_that_it_is_averse_to():
    cluster = Cluster(node("n"))
    cluster.submit(vcjob(task(replicas=1, spec=pod_spec(affinity=APART)), name="shy"))
    assert cluster.submit(vcjob()).phases == ["Pending"]


def test_spare_pods_do_not_take_the_room_of_needed_ones():
    cluster = Cluster(node("n", 2)).submit(vcjob(task("a", 3, minAvailable=1), task("b", 1)))
    assert sorted(cluster.bound()) == ["j-a-0", "j-b-0"]


def test_a_terminating_pod_holds_its_node_and_an_ended_one_does_not():
    first = vcjob(task(marks={STOP_SECONDS: "9"}), name="first")
    cluster = Cluster(node("n", 2)).submit(first).end_pod("first-worker-0")
    del cluster.objects["Job"]["first"]
    cluster.evict("first-worker-1").submit(vcjob())
    assert cluster.run(9).phases == ["Pending"]
    assert cluster.run(1).phases == ["Pending", "Running"]


def test_a_gang_beyond_the_clusters_total_gets_no_pods():
    cluster = Cluster().submit(vcjob(task(replicas=3, spec=requesting(8))))
    assert (cluster.pods, cluster.group["status"]) == ({}, {"phase": "Pending"})
    assert ("Unschedulable", f"resource in cluster is overused: overused {GPU}") in cluster.notices
    cluster.add("Node", node("n2"))
    assert cluster.run().phases[-1] == "Running"


def test_a_queues_capability_holds_a_gang_back_until_another_ends():
    cluster = Cluster()
    cluster.objects["Queue"]["default"]["spec"] = {"capability": {GPU: "3"}}
    cluster.submit(vcjob(task(spec=requesting(1)), name="first", minSuccess=1))
    assert cluster.submit(vcjob(task(spec=requesting(1)))).phases == ["Pending"]
    assert cluster.end_pod("first-worker-0").phases[-1] == "Running"


def test_a_gang_that_lacks_pods_says_so_after_a_moment():
    cluster = Cluster().submit(vcjob(task("a", 1), task("b", 1, dependsOn={"name": ["a"]})))
    assert not condition(cluster.group, "Unschedulable")
    assert (
        "1 Pending, 2 minAvailable" in condition(cluster.run(3).group, "Unschedulable")["message"]
    )


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.lists(st.integers(0, 8), min_size=1, max_size=4),
    st.lists(st.tuples(st.integers(1, 4), st.integers(1, 8)), min_size=1, max_size=4),
)
def test_no_node_is_overfilled_and_no_gang_is_partial(sizes, gangs):
    cluster = Cluster(*(node(str(index), gpus) for index, gpus in enumerate(sizes)))
    used = Counter()
    for index, (replicas, gpus) in enumerate(gangs):
        room = sum((size - used[str(n)]) // gpus for n, size in enumerate(sizes))
        cluster.submit(vcjob(task("w", replicas, spec=pod_spec(gpus)), name=f"g{index}"))
        hosts = [host for pod, host in cluster.bound().items() if pod.startswith(f"g{index}-")]
        assert len(hosts) == (replicas if room >= replicas else 0)
        used.update(hosts * gpus)
    assert all(used[str(index)] <= size for index, size in enumerate(sizes))


def test_a_pod_goes_to_a_fuller_node_whose_use_it_evens_out():
    cluster, tenant, spec = Cluster(), pod_spec(nodeName="n1"), pod_spec(2)
    tenant["containers"][0]["resources"] = {"requests": {"memory": "256Gi"}}
    metadata = {"name": "tenant", "annotations": {RUN_SECONDS: "inf"}}
    cluster.add("Pod", {"metadata": metadata, "spec": tenant})
    spec["containers"][0]["resources"]["limits"] |= {"cpu": "24", "memory": "1Gi"}
    assert cluster.submit(vcjob(task(replicas=1, spec=spec))).bound()["j-worker-0"] == "n1"


def test_a_taint_that_only_discourages_outweighs_a_preference():
    term = {"key": HOSTNAME, "operator": "In", "values": ["n0"]}
    liking = {PREFERRED: [{"weight": 100, "preference": {"matchExpressions": [term]}}]}
    cluster = Cluster(node("n0", taints=[TAINT | {"effect": "PreferNoSchedule"}]), node("n1"))
    cluster.submit(vcjob(task(spec=pod_spec(affinity={"nodeAffinity": liking}))))
    assert set(cluster.bound().values()) == {"n1"}


def test_in_a_large_cluster_a_preferred_node_may_be_overlooked():
    term = {"key": HOSTNAME, "operator": "In", "values": ["n100"]}
    liking = {PREFERRED: [{"weight": 100, "preference": {"matchExpressions": [term]}}]}
    cluster = Cluster(*(node(f"n{index}") for index in range(101)))
    cluster.submit(vcjob(task(spec=pod_spec(affinity={"nodeAffinity": liking}))))
    assert cluster.bound() == {"j-worker-0": "n0", "j-worker-1": "n100"}
