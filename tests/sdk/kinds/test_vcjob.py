"""Tests Volcano's defaults, and what placement reads from a job."""

import copy

import pytest

from hyperfed.kinds.vcjob import child
from hyperfed.pods import HOSTNAME, PREFERRED, REQUIRED
from tests.sdk.manifests.builders import container, task


def spec_of(*tasks, **fields):
    return child.with_defaults({"tasks": list(tasks or [task()]), **fields})


def test_defaults_are_filled_in_on_a_copy_and_only_once():
    written = {"tasks": [task(""), task("ps", 3, minAvailable=0, pod={"hostNetwork": True})]}
    untouched = copy.deepcopy(written)
    spec = child.with_defaults(written)
    fields = "schedulerName", "queue", "maxRetry", "minAvailable"
    assert [spec[field] for field in fields] == ["volcano", "default", 3, 2]
    assert [(t["name"], t["minAvailable"], t["maxRetry"]) for t in spec["tasks"]] == [
        ("default0", 2, 3),
        ("ps", 0, 3),
    ]
    assert [pod.get("dnsPolicy") for pod in child.pod_specs(spec)] == [
        None,
        "ClusterFirstWithHostNet",
    ]
    assert (written, child.with_defaults(spec)) == (untouched, spec)


@pytest.mark.parametrize(
    ("written", "added"),
    [({"env": []}, ()), ({"pytorch": []}, ("svc",)), ({"mpi": [], "svc": ["-x"]}, ("ssh",))],
)
def test_frameworks_bring_their_plugins(written, added):
    assert spec_of(plugins=written)["plugins"] == written | {name: [] for name in added}


def test_partitions_set_a_tasks_minimum():
    partitions = {"totalPartitions": 3, "partitionSize": 2, "minPartitions": 2}
    assert spec_of(task(replicas=6, partitionPolicy=partitions))["minAvailable"] == 4


@pytest.mark.parametrize(("minimum", "sizes"), [(0, [1, 2]), (4, [2, 2]), (5, [2, 3]), (2, [2, 0])])
def test_gang_sizes(minimum, sizes):
    tasks = task("a", 2, minAvailable=1), task("b", 4, minAvailable=2)
    assert child.gang_sizes(spec_of(*tasks, minAvailable=minimum)) == sizes


def test_a_later_share_names_no_task_that_it_lacks():
    spec = spec_of(task("ps", 1), task(replicas=9, dependsOn={"name": ["ps"]}), minAvailable=2)
    first, later = (child.share(spec, 1, 4, with_others=others) for others in (True, False))
    # Pods behind a dependsOn can't be part of the gang that they wait for.
    assert (first["minAvailable"], later["minAvailable"]) == (1, 4)
    assert [("dependsOn" in part["tasks"][-1]) for part in (first, later, spec)] == [
        True,
        False,
        True,
    ]


def test_only_counts_and_priority_change_in_place():
    old, new = spec_of(priorityClassName="low"), spec_of(task(replicas=5, gpus=2))
    assert child.updated(old, new) == spec_of(task(replicas=5))
    assert (
        child.fixed_part(old) == child.fixed_part(child.updated(old, new)) != child.fixed_part(new)
    )


def test_references():
    env = [{"name": "A", "valueFrom": {"secretKeyRef": {"name": "s1", "key": "k"}}}]
    pod = {
        "serviceAccountName": "robot",
        "imagePullSecrets": [{"name": "s2"}],
        "containers": [container(env=env)],
        "initContainers": [container(envFrom=[{"configMapRef": {"name": "c1"}}])],
        "volumes": [
            {"name": "a", "secret": {"secretName": "s3"}},
            {"name": "b", "projected": {"sources": [{"configMap": {"name": "c2"}}]}},
            {"name": "c", "csi": {"driver": "d", "nodePublishSecretRef": {"name": "s4"}}},
            {"name": "d", "persistentVolumeClaim": {"claimName": "v1"}},
        ],
    }
    spec = spec_of(task(pod=pod), priorityClassName="high", volumes=[{"volumeClaimName": "v2"}])
    found = {}
    for ref in child.references("team", spec):
        found.setdefault((ref.kind, ref.namespace), set()).add(ref.name)
    assert found == {
        ("Namespace", ""): {"team"},
        ("Queue", ""): {"default"},
        ("PriorityClass", ""): {"high"},
        ("ServiceAccount", "team"): {"robot"},
        ("Secret", "team"): {"s1", "s2", "s3", "s4"},
        ("ConfigMap", "team"): {"c1", "c2"},
        ("PersistentVolumeClaim", "team"): {"v1", "v2"},
    }


def avoiding(labels, key=HOSTNAME):
    term = {"topologyKey": key, "labelSelector": {"matchLabels": labels}}
    return {"affinity": {"podAntiAffinity": {REQUIRED: [term]}}}


def test_anti_affinity_sees_the_labels_that_volcano_adds():
    pod = avoiding({"volcano.sh/job-name": "x", "volcano.sh/task-spec": "ps"})
    spec = spec_of(task("ps"), task(pod=pod))
    for name, repels in (("x", True), ("y", False)):
        ps, worker = (pod_set.shape for pod_set in child.pod_sets("team", name, spec))
        assert (bool(ps.tags & worker.avoids), worker.tags) == (repels, frozenset())


def test_unmodelled_constraints_are_named():
    spec = spec_of(task(pod=avoiding({}, "zone")), networkTopology={"mode": "hard"})
    assert list(child.unmodelled(spec)) == ["anti-affinity wider than a node"]
    assert not list(child.unmodelled(spec_of()))


def test_a_node_hint_joins_the_users_preferences():
    own = {"weight": 1, "preference": {}}
    spec = spec_of(task(pod={"affinity": {"nodeAffinity": {PREFERRED: [own]}}}), task("ps"))
    untouched = copy.deepcopy(spec)
    hinted, plain = child.pod_specs(child.preferring(spec, [["n1"], []]))
    assert [term["weight"] for term in hinted["affinity"]["nodeAffinity"][PREFERRED]] == [1, 100]
    assert ("affinity" in plain, spec) == (False, untouched)
