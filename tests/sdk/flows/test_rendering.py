"""Tests a step's workload: the merge rules, and what the flow adds."""

import copy

import pytest

from hyperfed import marks
from hyperfed.errors import InvalidError
from hyperfed.flows import Probe, read_flow, read_probes, render_step
from hyperfed.kinds.workload import read_workload
from hyperfed.manifests import check, load
from tests.sdk.manifests.builders import (
    GPU,
    container,
    job_template,
    jobflow,
    step,
    task,
    with_metadata,
)
from tests.support import reference_files


def rendered(template, *steps, flow=None, **options):
    flow, template = read_flow(check(flow or jobflow(*steps))[0]), check(template)[0]
    before = copy.deepcopy((template, flow.steps))
    workload = render_step(flow, flow.steps["a"], template, **options)
    assert (template, flow.steps) == before
    return workload


def patched(template, patch):
    return rendered(template, step("a", patch={"jobSpec": patch}))["spec"]


def patched_pod(base, patch):
    template = job_template("a", task(pod=base))
    spec = patched(template, {"tasks": [{"template": {"spec": patch}}]})
    return spec["tasks"][0]["template"]["spec"]


def named(name, **fields):
    return {"name": name, **fields}


RESTART, ABORT = ({"event": "PodFailed", "action": a} for a in ("RestartJob", "AbortJob"))
JOB = {
    "a scalar is replaced": ("queue", "one", "two", "two"),
    "policies are replaced": ("policies", [RESTART], [ABORT], [ABORT]),
    "the topology is replaced": (
        "networkTopology",
        {"mode": "hard", "highestTierAllowed": 1},
        {"mode": "soft"},
        {"mode": "soft"},
    ),
    "plugins go by name": (
        "plugins",
        {"env": [], "svc": ["--a"]},
        {"svc": ["--b"], "ssh": []},
        {"env": [], "svc": ["--b"], "ssh": []},
    ),
    "volumes go by mountPath": (
        "volumes",
        [{"mountPath": "/a", "volumeClaim": {}}, {"mountPath": "/b", "volumeClaimName": "b"}],
        [{"mountPath": "/a", "volumeClaimName": "a"}],
        [{"mountPath": "/a", "volumeClaimName": "a"}, {"mountPath": "/b", "volumeClaimName": "b"}],
    ),
}
POD = {
    "the security context is replaced": (
        "securityContext",
        {"runAsUser": 1},
        {"fsGroup": 2},
        {"fsGroup": 2},
    ),
    "a volume is replaced by name": (
        "volumes",
        [named("a", emptyDir={}), named("b", emptyDir={})],
        [named("c", emptyDir={}), named("a", hostPath={"path": "/a"})],
        [named("a", hostPath={"path": "/a"}), named("b", emptyDir={}), named("c", emptyDir={})],
    ),
    "the node selector goes by key": (
        "nodeSelector",
        {"a": "1", "b": "1"},
        {"b": "2"},
        {"a": "1", "b": "2"},
    ),
    "a toleration goes by key, and among several by effect": (
        "tolerations",
        [{"key": "a", "effect": "NoSchedule"}, {"key": "a", "effect": "NoExecute"}, {"key": "b"}],
        [{"key": "a", "effect": "NoExecute", "value": "x"}, {"key": "b", "effect": "NoSchedule"}],
        [
            {"key": "a", "effect": "NoSchedule"},
            {"key": "a", "effect": "NoExecute", "value": "x"},
            {"key": "b", "effect": "NoSchedule"},
        ],
    ),
    "host aliases go by ip": (
        "hostAliases",
        [{"ip": "10.0.0.1", "hostnames": ["a"]}],
        [{"ip": "10.0.0.1", "hostnames": ["b"]}],
        [{"ip": "10.0.0.1", "hostnames": ["b"]}],
    ),
    "init containers merge like containers": (
        "initContainers",
        [named("fetch", image="a", args=["x"])],
        [named("fetch", image="b"), named("unpack", image="c")],
        [named("fetch", image="b", args=["x"]), named("unpack", image="c")],
    ),
}
CONTAINER = {
    "the command is replaced": ("command", ["a", "b"], ["c"], ["c"]),
    "a variable is replaced whole": (
        "env",
        [named("A", valueFrom={"fieldRef": {"fieldPath": "metadata.name"}}), named("B", value="1")],
        [named("A", value="2"), named("C", value="3")],
        [named("A", value="2"), named("B", value="1"), named("C", value="3")],
    ),
    "an entry can be deleted": (
        "env",
        [named("A", value="1"), named("B", value="1")],
        [{"name": "A", "$patch": "delete"}],
        [named("B", value="1")],
    ),
    "a mount goes by path before it goes by name": (
        "volumeMounts",
        [named("u", mountPath="/a"), named("v", mountPath="/b")],
        [named("u", mountPath="/c"), named("v", mountPath="/a")],
        [named("v", mountPath="/a"), named("v", mountPath="/b"), named("u", mountPath="/c")],
    ),
    "a mount found by name keeps its path": (
        "volumeMounts",
        [named("u", mountPath="/a")],
        [named("u", readOnly=True)],
        [named("u", mountPath="/a", readOnly=True)],
    ),
    "ports go by number": (
        "ports",
        [{"containerPort": 80, "name": "web"}],
        [{"containerPort": 80, "protocol": "UDP"}, {"containerPort": 81}],
        [{"containerPort": 80, "name": "web", "protocol": "UDP"}, {"containerPort": 81}],
    ),
    "resources go by name, and an accelerator's request follows its limit": (
        "resources",
        {"requests": {"cpu": 1, "memory": "1Gi"}, "limits": {GPU: 1}},
        {"requests": {"cpu": 2}, "limits": {GPU: 8}},
        {"requests": {"cpu": 2, "memory": "1Gi", GPU: 8}, "limits": {GPU: 8}},
    ),
}


def cases(table):
    return pytest.mark.parametrize(("field", "base", "patch", "want"), table.values(), ids=table)


@cases(JOB)
def test_a_job_field(field, base, patch, want):
    assert patched(job_template(**{field: base}), {field: patch})[field] == want


@cases(POD)
def test_a_pod_field(field, base, patch, want):
    assert patched_pod({field: base}, {field: patch})[field] == want


@cases(CONTAINER)
def test_a_container_field(field, base, patch, want):
    volumes = [named("u", emptyDir={}), named("v", emptyDir={})]
    pod = {"volumes": volumes, "containers": [container(**{field: base})]}
    [result] = patched_pod(pod, {"containers": [named("main", **{field: patch})]})["containers"]
    assert (result[field], result["image"]) == (want, "train:1")


def test_tasks_are_changed_added_and_deleted_by_name():
    template = job_template("a", task("ps"), task(""), task("log"))
    patch = [task("new", 5), named("default1", replicas=3), {"name": "log", "$patch": "delete"}]
    tasks = patched(template, {"tasks": patch})["tasks"]
    assert [(t["name"], t["replicas"]) for t in tasks] == [("ps", 2), ("default1", 3), ("new", 5)]


@pytest.mark.parametrize(
    ("patch", "words"),
    [
        ({"tasks": [{"replicas": 1}]}, "patch.tasks[0].name: is required among several tasks"),
        ({"tasks": [named("wroker", replicas=1)]}, "no task 'wroker' (did you mean worker?)"),
        ({"tasks": [{"name": "x", "$patch": "delete"}]}, "has no such task to delete"),
        ({"minAvailable": 5}, "patch.minAvailable: 5 is more than the 4 pods"),
        (
            {"tasks": [named("ps", template={"spec": {"containers": [named("mian")]}})]},
            "containers[0].name: the template has no container 'mian' (did you mean main?)",
        ),
    ],
)
def test_a_patch_that_does_not_fit_its_template(patch, words):
    with pytest.raises(InvalidError) as caught:
        patched(job_template("a", task("ps"), task()), patch)
    assert words in str(caught.value)


def test_a_step_has_volcanos_name_and_marks_and_only_our_annotations():
    notes = {"note": "x", "hyperfed.io/max-restarts": "1"}
    template = with_metadata(job_template("t"), labels={"a": "b"}, annotations=notes)
    notes = {"max-restarts": "2", "start-timeout": "1m", "suspend": "true"}
    notes = {f"hyperfed.io/{key}": value for key, value in notes.items()}
    flow = with_metadata(jobflow(step("a", template="t")), annotations=notes)
    labels = {
        "volcano.sh/createdByJobFlow": "default.demo",
        "volcano.sh/createdByJobTemplate": "default.t",
    }
    assert rendered(template, flow=flow)["metadata"] == {
        "name": "demo-a",
        "namespace": "default",
        "labels": labels,
        "annotations": labels
        | {"hyperfed.io/max-restarts": "1", "hyperfed.io/start-timeout": "1m"},
    }


@pytest.mark.parametrize(
    ("fields", "clusters", "kind", "shares", "allowed"),
    [
        ({}, (), "vcjob", [None], ()),
        ({"clusterNames": ["x", "y"]}, (), "vcjob", [None], ("x", "y")),
        ({}, ("z",), "vcjob", [None], ("z",)),
        ({"replicas": 2}, ("z",), "hyperjob", [None, None], ("z",)),
        (
            {"replicas": 2, "splitPolicy": {"mode": "static", "accelerators": 5}},
            (),
            "hyperjob",
            [3, 2],
            (),
        ),
    ],
)
def test_where_a_step_may_go(fields, clusters, kind, shares, allowed):
    workload = read_workload(rendered(job_template(), step("a", **fields), clusters=clusters))
    [group] = workload.groups.values()
    assert (workload.kind.key, group.shares, group.cluster_names) == (kind, shares, allowed)
    assert group.template.manifest["metadata"]["labels"][marks.FLOW] == "default.demo"


def test_a_target_carries_the_probes_about_its_own_tasks():
    probe = {
        "httpGetList": [{"taskName": "worker", "httpHeader": {"name": "A", "value": "b"}}],
        "tcpSocketList": [{"taskName": "other", "port": 1}],
        "taskStatusList": [{"phase": "Completed"}],
    }
    steps = step("a"), step("b", "a", probe=probe), step("c", "a", probe=probe)
    workload = rendered(job_template(), *steps)
    assert read_probes(workload["metadata"]["annotations"]) == (
        Probe("http", "worker", port=80, path="/", header_name="A", header_value="b"),
        Probe("status", phase="Succeeded"),
    )
    assert read_workload(workload).name == "demo-a"
    assert marks.PROBES not in check(workload)[0]["metadata"]["annotations"]


@pytest.mark.parametrize("path", reference_files("manifests/jobflow/volcano-patch-design--2.yaml"))
def test_volcanos_design_adds_a_volume_and_its_mount(path):
    template, obj = load([path], namespace="training").objects
    flow, want = read_flow(obj), copy.deepcopy(template["spec"])
    pod = want["tasks"][0]["template"]["spec"]
    pod["volumes"] = [named("data-volume", emptyDir={})]
    pod["containers"][0]["volumeMounts"] = [named("data-volume", mountPath="/app/data")]
    assert render_step(flow, flow.steps["ml-task"], template)["spec"] == want
