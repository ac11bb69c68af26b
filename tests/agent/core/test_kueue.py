"""Tests what the core reports of a member's Kueue, and how it finds the kinds that it manages."""

import orjson
import pytest

from hyperfed import marks
from hyperfed.kueue import fixtures
from hyperfed.v1 import member_pb2 as pb
from hyperfed_agent.core.cluster.kueue_queues import NamespaceLabels, read_object
from hyperfed_agent.core.cluster.kueue_workloads import read_workload
from hyperfed_agent.core.model import Ref
from hyperfed_agent.core.requests import Reply
from hyperfed_agent.core.resources import POD
from tests.agent.objects import CREATE, GPU, TFJOB, tfjob

SUSPENDED = Reply(200, {"spec": {"runPolicy": {"suspend": True}}})
ADMISSION = {
    "clusterQueue": "team",
    "podSetAssignments": [
        {"name": "main", "count": 4, "flavors": {GPU: "h100"}, "resourceUsage": {GPU: "8"}}
    ],
}


def true(kind, reason="", message="", status="True"):
    return {"type": kind, "status": status, "reason": reason, "message": message}


ADMITTED = [true("QuotaReserved"), true("Admitted")]


def workload(uid, conditions=(), name="w", active=True, owner="TFJob", **status):
    metadata = {"name": name, "ownerReferences": [{"kind": owner, "uid": uid}]}
    status["conditions"] = list(conditions)
    return read_workload({"metadata": metadata, "spec": {"active": active}, "status": status})


def submit(bench):
    work = tfjob()
    work.manifest["metadata"]["annotations"][marks.KUEUE] = "default"
    bench.orders(work.order(CREATE), full=True)
    return work


@pytest.fixture
def work(bench):
    bench.faults["dry-run", TFJOB.kind] = SUSPENDED
    work = submit(bench)
    work.uid = bench.objects[work.ref]["metadata"]["uid"]
    return work


def show(bench, old, new):
    bench.core.kueue_workloads.changed(old, new)
    bench.settle()
    return new


def reported(bench, kind):
    return {r.name: f for r, f in bench.core._outbox.fixtures.current.items() if r.kind == kind}


def used(bench):
    return [(u.flavor, u.amount) for u in bench.core._outbox.queue_usage.current["team"].used]


@pytest.mark.parametrize(
    ("fields", "state", "reason", "words"),
    [
        ({"conditions": ADMITTED}, "ADMITTED", "", ""),
        (
            {"conditions": [true("QuotaReserved", "Pending", "2 more needed", "False")]},
            "WAITING",
            "NotAdmitted",
            "Kueue hasn't admitted it: 2 more needed",
        ),
        (
            {
                "conditions": [true("QuotaReserved")],
                "admissionChecks": [{"name": "nodes", "state": "Pending", "message": "soon"}],
            },
            "WAITING",
            "NotAdmitted",
            "admission check nodes: soon",
        ),
        (
            {"conditions": [*ADMITTED, true("Evicted", "Preempted", "x")]},
            "EVICTED",
            "Preempted",
            "x",
        ),
        ({"conditions": ADMITTED, "active": False}, "DEACTIVATED", "Deactivated", "w is inactive"),
        (
            {"conditions": [true("Evicted", "DeactivatedDueToAdmissionCheck")], "active": False},
            "EVICTED",
            "DeactivatedDueToAdmissionCheck",
            "",
        ),
        ({"conditions": [true("Evicted", "Deactivated")]}, "WAITING", "NotAdmitted", ""),
    ],
)
def test_a_child_has_its_workloads_state(bench, work, fields, state, reason, words):
    show(bench, None, workload(work.uid, **fields))
    report = bench.hub.children[work.key]
    assert (pb.KueueState.Name(report.kueue.state), report.reason) == (
        f"KUEUE_STATE_{state}",
        reason,
    )
    assert words in report.message


def test_usage_adds_up_everyones_workloads_less_what_they_have_given_back(bench, work):
    ours = show(bench, None, workload(work.uid, ADMITTED, admission=ADMISSION))
    spare = [{"name": "main", "count": 3}]
    other = show(bench, None, workload("x", ADMITTED, admission=ADMISSION, reclaimablePods=spare))
    assert used(bench) == [("h100", 10_000)]
    assert bench.hub.children[work.key].kueue.reserved[0].used[0].amount == 8000
    show(bench, ours, workload(work.uid, [true("Finished")], admission=ADMISSION))
    show(bench, other, None)
    assert used(bench) == []
    assert not bench.hub.children[work.key].HasField("kueue")


def test_a_pods_own_workload_counts_for_its_job(bench, work):
    pod = work.template("worker")
    pod["metadata"] |= {"namespace": "default", "name": "p"}
    uid = bench.put({"apiVersion": "v1", "kind": POD.kind} | pod)["metadata"]["uid"]
    waiting = show(bench, None, workload(uid, owner="Pod"))
    assert bench.hub.children[work.key].kueue.state == pb.KUEUE_STATE_WAITING
    show(bench, waiting, workload(uid, [true("Evicted", "Preempted")], owner="Pod"))
    assert bench.hub.children[work.key].kueue.state == pb.KUEUE_STATE_EVICTED


def test_a_kind_that_kueue_does_not_suspend_is_refused_until_it_does(bench):
    work = submit(bench)
    assert bench.hub.children[work.key].reason == "NotUnderKueue"
    assert (bench.sent("create"), [*reported(bench, fixtures.UNMANAGED)]) == (
        [],
        ["kubeflow.org/v1/TFJob"],
    )
    bench.advance(600)
    assert reported(bench, fixtures.UNMANAGED)
    bench.faults["dry-run", TFJOB.kind] = SUSPENDED
    bench.advance(60)
    assert not reported(bench, fixtures.UNMANAGED)


def test_a_kind_whose_pods_kueue_gates_counts_as_managed(bench):
    pods = {"metadata": {"annotations": {"kueue.x-k8s.io/pod-suspending-parent": "deployment"}}}
    bench.faults["dry-run", TFJOB.kind] = Reply(200, {"spec": {"template": pods}})
    assert submit(bench).ref in bench.objects


def test_a_job_without_the_mark_costs_no_dry_run(bench):
    bench.orders(tfjob().order(CREATE), full=True)
    assert (bench.sent("create")[-1].ref.type, bench.sent("dry-run")) == (TFJOB, [])


def put(bench, kind, name, namespace="", **spec):
    obj = {"metadata": {"name": name, "namespace": namespace}, "spec": spec}
    bench.core.kueue_queues.object_changed(None, read_object(Ref(fixtures.GROUP, kind), obj))


@pytest.mark.parametrize(
    ("selector", "admits"),
    [
        (None, False),
        ({}, True),
        ({"matchLabels": {"team": "a"}}, True),
        ({"matchLabels": {"x": "y"}}, False),
    ],
)
def test_a_local_queue_is_judged_by_the_namespace_selector(bench, selector, admits):
    put(bench, "LocalQueue", "main", "lab", clusterQueue="team")
    put(bench, "ClusterQueue", "team", namespaceSelector=selector)
    bench.core.kueue_queues.namespace_changed(None, NamespaceLabels("lab", {"team": "a"}))
    obstacle = reported(bench, "LocalQueue")["main"].obstacle
    assert ("namespaceSelector doesn't match the namespace lab" in obstacle) != admits


@pytest.mark.parametrize("field", ["cohort", "cohortName"])
def test_both_versions_of_a_cluster_queue_read_alike(bench, field):
    flavor = {"name": "f", "resources": [{"name": GPU, "nominalQuota": 8, "lendingLimit": "0"}]}
    put(bench, "ClusterQueue", "team", resourceGroups=[{"flavors": [flavor]}], **{field: "all"})
    limits = {GPU: {"nominalQuota": 8000, "lendingLimit": 0}}
    assert orjson.loads(reported(bench, "ClusterQueue")["team"].content) == {
        "parent": "all",
        "resourceGroups": [[{"name": "f", "resources": limits}]],
    }


@pytest.mark.parametrize(("more", "exempt"), [({}, True), ({marks.MANAGED: "true"}, False)])
def test_only_the_members_owner_can_exempt_a_namespace(bench, more, exempt):
    labels = {"hyperfed.io/kueue": "ignore"} | more
    bench.core.kueue_queues.namespace_changed(None, NamespaceLabels("lab", labels))
    assert bool(reported(bench, fixtures.UNMANAGED)) == exempt
