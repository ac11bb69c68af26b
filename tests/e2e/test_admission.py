"""The hub learns what real admission plugins make of a pod, and leaves a member that refuses it."""

import json

import pytest

from tests.e2e.builders import GPU, batch_job, manifest, nodes, pod_template, tuned, vcjob
from tests.e2e.charted import AGENT
from tests.e2e.federation import federation
from tests.peers.programs import needs_training_operator
from tests.support import until

pytestmark = pytest.mark.long

SIZE = {"resources": {"cpu": "64", "memory": "512Gi", GPU: "8"}}
SANDBOXED = {"key": "sandboxed", "effect": "NoSchedule"}
CLUSTERS = {
    "west": [nodes(2) | SIZE],
    "east": [nodes(3) | SIZE],
    "cloud": [
        nodes(4, taints=[{"key": GPU, "value": "present", "effect": "NoSchedule"}]) | SIZE,
        nodes(1, taints=[SANDBOXED], labels={"runtime": "sandboxed"}) | SIZE,
    ],
}
"""West is the tightest fit, so it is tried first."""
RESTRICTED = {"pod-security.kubernetes.io/enforce": "restricted"}


@pytest.fixture(scope="module")
def admitting(tmp_path_factory):
    plugins = {"cloud": ["ExtendedResourceToleration"]}
    with federation(tmp_path_factory.mktemp("admission"), CLUSTERS, admission=plugins) as running:
        yield running


@pytest.fixture
def fed(admitting):
    yield admitting
    admitting.reset()
    assert not admitting.new_tracebacks()


def planned(fed, job):
    [plan] = json.loads(fed.cli("plan", "-o", "json", given=[job]).stdout)["workloads"]
    return [child["cluster"] for child in plan["children"]]


def events(fed, job):
    return "\n".join(f"{event.reason}: {event.message}" for event in fed.status(job).events)


def of_kind(kind, name):
    """Two pods of 8 GPUs, in a shape of their own."""
    template = pod_template(8, container="pytorch")
    template["spec"] |= {} if kind == "pytorch" else {"restartPolicy": "Never"}
    template["metadata"]["labels"] = {"shape": name}
    if kind == "vcjob":
        job = vcjob(name, tasks=[{"name": "worker", "replicas": 2, "template": template}])
    elif kind == "batch":
        job = batch_job(name, template, parallelism=2, completions=2)
    else:
        roles = {role: {"replicas": 1, "template": template} for role in ("Master", "Worker")}
        job = manifest("kubeflow.org/v1", "PyTorchJob", name, spec={"pytorchReplicaSpecs": roles})
    return tuned(job, cluster_names="west,east")


def set_quota(member, pods):
    member.create(manifest("v1", "ResourceQuota", "few", spec={"hard": {"pods": str(pods)}}))
    until(lambda: member.get("ResourceQuota", "few")["status"].get("used"))


def test_a_gpu_job_without_a_toleration_runs_where_admission_adds_it(fed):
    job = vcjob("untolerating", 4)
    assert planned(fed, job) == ["cloud"]
    assert fed.running(fed.apply(job)) == {"untolerating": "cloud"}


def test_a_runtime_class_opens_tainted_nodes(fed):
    rules = {"nodeSelector": {"runtime": "sandboxed"}, "tolerations": [SANDBOXED]}
    fed["cloud"].create(
        manifest("node.k8s.io/v1", "RuntimeClass", "box", handler="box", scheduling=rules)
    )
    pod = {"runtimeClassName": "box", "nodeSelector": {"runtime": "sandboxed"}}
    assert planned(fed, vcjob("planned", pod=pod, marks={"shape": "planned"})) == ["cloud"]
    assert fed.running(fed.apply(vcjob("boxed", pod=pod))) == {"boxed": "cloud"}


def test_default_requests_are_counted_for_as_long_as_the_member_has_them(fed):
    limits = [{"type": "Container", "defaultRequest": {"cpu": "40"}}]
    fed["west"].create(manifest("v1", "LimitRange", "cpu", spec={"limits": limits}))
    free = tuned(vcjob("free", 4, each=1, marks={"shape": "free"}), cluster_names="west,east")
    until(lambda: planned(fed, free) == ["east"])
    pinned = fed.apply(tuned(vcjob("pinned", 4, each=1), cluster_names="west"))
    fed.waiting(pinned, "they need 160 cpu, 40 each; 128 free; its admission adds 40 cpu")
    assert fed.created() == []
    fed["west"].delete("LimitRange", "cpu")
    assert fed.running(pinned) == {"pinned": "west"}


@pytest.mark.parametrize(
    "kind", ["vcjob", "batch", pytest.param("pytorch", marks=needs_training_operator)]
)
@pytest.mark.parametrize("cause", ["quota", "security", "policy"])
def test_a_job_whose_pods_are_refused_moves_on(fed, kind, cause):
    west, name = fed["west"], f"{kind}-{cause}"
    words = {"quota": "ResourceQuota few", "security": "violates PodSecurity"}.get(cause, "closed")
    if cause == "quota":
        set_quota(west, 1)
    elif cause == "policy":
        west.refuse_pods("west is closed")
    else:
        west.patch("Namespace", "default", {"metadata": {"labels": RESTRICTED}})
    try:
        job = fed.apply(of_kind(kind, name))
        until(lambda: fed.status(job).children[0].cluster == "east")
        assert fed.running(job, pods=2) == {name: "east"}
        assert words in events(fed, job)
    finally:
        west.patch("Namespace", "default", {"metadata": {"labels": dict.fromkeys(RESTRICTED)}})


def test_a_policy_against_pods_without_an_owner_stops_no_job(fed):
    fed["west"].refuse_pods("pods need an owner", "has(object.metadata.ownerReferences)")
    assert fed.running(fed.apply(of_kind("vcjob", "owned"))) == {"owned": "west"}


def test_without_the_right_to_create_pods_jobs_run_and_a_half_created_one_moves(fed):
    west = fed["west"]
    roles = json.loads(west.kubectl("get", "clusterroles", "-o", "json"))["items"]
    [role] = [r for r in roles if r["metadata"]["name"].endswith(f"{AGENT}:jobs")]
    path = f"/apis/rbac.authorization.k8s.io/v1/clusterroles/{role['metadata']['name']}"
    dry_runs = {"apiGroups": [""], "resources": ["pods"], "verbs": ["create"]}
    assert dry_runs in role["rules"]
    west.request("PATCH", path, {"rules": [rule for rule in role["rules"] if rule != dry_runs]})
    try:
        plain = fed.apply(of_kind("batch", "plain"))
        assert fed.running(plain) == {"plain": "west"}
        fed.hub.delete(plain)
        until(lambda: not west.list("Pod") and fed.free("west") == 16)
        set_quota(west, 1)
        job = fed.apply(of_kind("batch", "halved"))
        until(lambda: fed.status(job).children[0].cluster == "east")
        assert fed.running(job, pods=2) == {"halved": "east"}
        assert "exceeded quota: few" in events(fed, job)
    finally:
        west.request("PATCH", path, {"rules": role["rules"]})


def test_a_field_that_the_members_crd_lacks_is_named_and_the_job_goes_elsewhere(fed):
    west, crd = fed["west"], ("CustomResourceDefinition", "jobs.batch.volcano.sh")
    versions = west.get(*crd)["spec"]["versions"]
    anything = {"x-kubernetes-preserve-unknown-fields": True}
    fields = ("queue", "maxRetry", "minAvailable", "schedulerName", "tasks")
    spec = {"type": "object", "properties": dict.fromkeys(fields, anything)}
    schema = {"type": "object", "properties": {"spec": spec, "status": anything}}
    older = [versions[0] | {"schema": {"openAPIV3Schema": schema}}]
    west.patch(*crd, {"spec": {"versions": older}})
    try:
        job = vcjob("topology", networkTopology={"mode": "soft"})
        path = "/apis/batch.volcano.sh/v1alpha1/namespaces/default/jobs?dryRun=All"
        until(lambda: "networkTopology" not in west.request("POST", path, job)[1]["spec"])
        stored = fed.apply(tuned(job, cluster_names="west,east"))
        assert fed.running(stored) == {"topology": "east"}
        assert 'unknown field "spec.networkTopology"' in events(fed, stored)
    finally:
        west.patch(*crd, {"spec": {"versions": versions}})
