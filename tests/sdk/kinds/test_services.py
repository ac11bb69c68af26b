"""Tests Services, volume claims, Deployments and StatefulSets as the SDK reads them."""

import pytest

from hyperfed import registry
from hyperfed.errors import InvalidError
from hyperfed.kinds.services import ServiceIndex
from hyperfed.kinds.workload import read_workload
from hyperfed.manifests import check, load
from hyperfed.manifests.objects.volume_claims import edit_problems
from tests.sdk.manifests import kinds as k
from tests.sdk.manifests.builders import manifest, task, vcjob, with_metadata


def service(name="web", **spec):
    spec = {"selector": {"app": "demo"}, "ports": [{"port": 80}]} | spec
    return manifest(registry.SERVICE, name, spec=spec)


def claim(**spec):
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}} | spec
    return manifest(registry.VOLUME_CLAIM, spec=spec)


def template_of(obj):
    return read_workload(check(obj)[0]).groups[""].template


def following(target, obj=None):
    return with_metadata(obj or vcjob(), annotations={"hyperfed.io/same-cluster-as": target})


@pytest.mark.parametrize(
    ("job", "selector", "selected"),
    [
        (k.deployment(), {"app": "demo"}, True),
        (k.deployment(), {"app": "demo", "tier": "web"}, False),
        (k.batch_job(), {"job-name": "demo"}, True),
        (k.batch_job(), {"job-name": "other"}, False),
        (
            k.batch_job(),
            {"job-name": "demo", "batch.kubernetes.io/job-completion-index": "0"},
            True,
        ),
        (k.batch_job(), {"batch.kubernetes.io/job-completion-index": "0"}, False),
        (vcjob(), {"volcano.sh/job-name": "demo"}, True),
        (vcjob(), {"volcano.sh/job-name": "demo", "volcano.sh/task-spec": "none"}, False),
        (k.stateful_set(), {"statefulset.kubernetes.io/pod-name": "demo-1"}, True),
        (k.stateful_set(), {"statefulset.kubernetes.io/pod-name": "demon-1"}, False),
        (k.ray_cluster(), {"ray.io/cluster": "demo", "ray.io/node-type": "head"}, True),
        (k.ray_cluster(), {"ray.io/cluster": "other", "ray.io/node-type": "head"}, False),
        (k.leader_worker_set(), {"leaderworkerset.sigs.k8s.io/name": "demo"}, True),
    ],
)
def test_a_service_selects_by_a_pods_own_labels_and_its_operators(job, selector, selected):
    index = ServiceIndex([check(service(selector=selector))[0]])
    found = index.selecting(template_of(job), "demo")
    assert bool(found) == selected
    for ref in found:
        index.remove(ref)
        assert not index.selecting(template_of(job), "demo")


@pytest.mark.parametrize(
    ("obj", "fault"),
    [
        (service(selector={}), "spec.selector: selects no pods"),
        (service(ports=[]), "spec.ports: is required"),
        (service(ports=[{"port": 80}, {"port": 81}]), "name: is required"),
        (service(ports=[{"port": 80, "nodePort": 30000}]), "needs the type NodePort"),
        (service("1st"), "must start with a letter"),
        (claim(accessModes=["Read"]), "accessModes"),
        (claim(resources={"requests": {"storage": 0}}), "more than zero"),
        (k.deployment(selector={"matchLabels": {"app": "x"}}), "doesn't match"),
        (k.deployment(strategy={"rollingUpdate": {"maxSurge": 0, "maxUnavailable": "0%"}}), "be 0"),
        (k.deployment(strategy={"type": "Recreate", "rollingUpdate": {}}), "with the type"),
        (following("cache"), "must be KIND/NAME"),
        (following("deploymnt/cache"), "did you mean deployment"),
        (following("service/cache"), "not a workload"),
        (following("vcjob/demo"), "names the workload itself"),
    ],
)
def test_faults(obj, fault):
    with pytest.raises(InvalidError, match=fault):
        check(obj)


NAMED = claim(volumeName="x")["spec"]


@pytest.mark.parametrize(
    ("obj", "path"),
    [
        (claim(volumeName="x"), "spec.volumeName"),
        (
            vcjob(volumes=[{"mountPath": "/data", "volumeClaim": NAMED}]),
            "spec.volumes[0].volumeClaim.volumeName",
        ),
        (
            k.stateful_set(volumeClaimTemplates=[{"metadata": {"name": "data"}, "spec": NAMED}]),
            "spec.volumeClaimTemplates[0].spec.volumeName",
        ),
        (
            with_metadata(service(), annotations={"example.com/expose": "true", "team": "a"}),
            "metadata.annotations",
        ),
    ],
)
def test_what_needs_a_privilege_gets_a_warning(obj, path):
    [warning] = check(obj)[1]
    assert (warning.path, "whose owner" in warning.message) == (path, True)


def test_an_address_from_another_cluster_is_dropped_with_a_warning():
    obj, [warning] = check(service(clusterIP="10.0.0.1", clusterIPs=["10.0.0.1"]))
    assert (sorted(obj["spec"]), warning.path) == (["ports", "selector"], "spec.clusterIP")


def test_only_a_claims_size_can_be_edited():
    edited = claim(storageClassName="fast", resources={"requests": {"storage": "2Gi"}})
    assert [problem.path for problem in edit_problems(claim(), edited)] == ["spec.storageClassName"]


def test_a_stateful_sets_claims_survive_its_attempts():
    policy = {"whenDeleted": "Delete", "whenScaled": "Delete"}
    obj = k.stateful_set(persistentVolumeClaimRetentionPolicy=policy)
    assert "taken as Retain" in check(obj)[1][0].message
    assert template_of(obj).spec["persistentVolumeClaimRetentionPolicy"] == {"whenScaled": "Delete"}


@pytest.mark.parametrize(
    ("change", "in_place"),
    [
        ({"image": "other:2", "env": [{"name": "A", "value": "b"}]}, True),
        ({"resources": {"limits": {"nvidia.com/gpu": 4}}}, False),
        ({"ports": [{"containerPort": 80, "hostPort": 80}]}, False),
    ],
)
def test_an_edit_rolls_out_unless_it_changes_the_placement(change, in_place):
    before, obj = template_of(k.deployment()), k.deployment(replicas=3, minReadySeconds=5)
    obj["spec"]["template"]["spec"]["containers"][0] |= change
    after = template_of(obj)
    assert (before.fixed_digest == after.fixed_digest) == in_place
    assert (before.updated_to(after) == after) == in_place


def client(*args):
    container = {"name": "main", "image": "a", "args": list(args)}
    return vcjob(task(pod={"containers": [container]}), name="client")


@pytest.mark.parametrize(
    ("job", "suggested"),
    [
        (client("--endpoint=web:80"), True),
        (client("curl http://web/ready"), True),
        (client("web-0.web.default.svc.cluster.local"), True),
        (client("--host", "web"), True),
        (client("crawl the web now", "web.example.com:80", "/web", "web.other.svc:80"), False),
        (following("deploy/demo", client("web:80")), False),
    ],
)
def test_naming_another_workloads_service_suggests_the_annotation(job, suggested):
    hints = [warning.hint for warning in load([k.deployment(), service(), job]).warnings]
    assert hints == ["add the annotation hyperfed.io/same-cluster-as: deployment/demo"] * suggested


def test_a_service_behind_volcanos_network_policy_gets_a_warning():
    selecting = service(selector={"volcano.sh/job-name": "demo"})
    [warning] = load([vcjob(plugins={"svc": []}), selecting]).warnings
    assert "--disable-network-policy" in warning.hint
