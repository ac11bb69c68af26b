"""Tests suspension in a member, finished work, growth and volumes, under the real controllers."""

import json

import pytest

from hyperfed import marks
from hyperfed_sandbox.standin.node.kubelet import RUN_SECONDS
from tests.e2e.builders import GPU, batch_job, manifest, pod_template, queue, tfjob, vcjob
from tests.e2e.member import names, uid
from tests.peers.programs import needs_training_operator
from tests.support import until

INDEX = "batch.kubernetes.io/job-completion-index"
END = {"metadata": {"annotations": {RUN_SECONDS: "0"}}}


def in_queue(job, name):
    job["metadata"]["labels"] = {"volcano.sh/queue-name": name}
    return job


def used(fed, name):
    status = fed.hub.get("queue", name).to_dict()["status"]
    return int(status["allocated"].get(GPU, 0))


def claims(member):
    return json.loads(member.kubectl("get", "pvc", "-o", "json"))["items"]


def bind(member, claim):
    """As a provisioner would. A real scheduler places no pod whose claim is unbound."""
    name, spec = claim["metadata"]["name"], claim["spec"]
    volume = {
        "accessModes": spec["accessModes"],
        "capacity": spec["resources"]["requests"],
        "hostPath": {"path": "/checkpoints"},
    }
    created = manifest("v1", "PersistentVolume", name, spec=volume)
    assert member.request("POST", "/api/v1/persistentvolumes", created)[0] == 201
    bound = {
        "metadata": {"annotations": {"pv.kubernetes.io/bind-completed": "yes"}},
        "spec": {"volumeName": name},
    }
    member.kubectl("patch", "pvc", name, "--type=merge", "-p", json.dumps(bound))


def command(member, job, action):
    target = {"apiVersion": "batch.volcano.sh/v1alpha1", "kind": "Job", "name": job}
    target["uid"] = uid(member.get("Job", job))
    order = manifest("bus.volcano.sh/v1alpha1", "Command", action.lower(), action=action)
    path = "/apis/bus.volcano.sh/v1alpha1/namespaces/default/commands"
    assert member.request("POST", path, order | {"target": target})[0] == 201


@pytest.mark.long
def test_a_job_that_is_aborted_in_its_member_is_suspended_and_then_runs(fed):
    job = fed.start(vcjob("paused", 2))
    member = fed[fed.running(job)["paused"]]
    command(member, "paused", "AbortJob")
    fed.reaches(job, "Suspended")
    assert "stays suspended in" in fed.cli("resume", "vcjob", "paused").stdout
    command(member, "paused", "ResumeJob")
    fed.finish(job)
    assert fed.created("paused") == [member.name]


@pytest.mark.parametrize("mode", ["Indexed", pytest.param("NonIndexed", marks=pytest.mark.long)])
@pytest.mark.variant
def test_finished_pods_cost_nothing_and_never_run_again(fed, mode):
    template = pod_template(restartPolicy="Never")
    shards = batch_job("shards", template, parallelism=4, completions=4, completionMode=mode)
    job = fed.start(queue("shards", 4), in_queue(shards, "shards"))
    first = fed[fed.running(job)["shards"]]
    *done, last = first.pods("shards")
    for name in names(done):
        first.patch("Pod", name, END)
    until(lambda: used(fed, "shards") == 1)
    fed.cli("cluster", "drain", first.name)

    second = fed[fed.running(job, pods=1)["shards"]]
    [pod] = second.pods("shards")
    assert second is not first
    assert pod["metadata"]["annotations"].get(INDEX) == last["metadata"]["annotations"].get(INDEX)
    second.patch("Pod", pod["metadata"]["name"], END)
    [child] = fed.reaches(job, "Completed").children
    assert (child.succeeded, len(fed.pods_ever("shards"))) == (4, 5)


@pytest.mark.long
@needs_training_operator
def test_a_server_that_is_to_be_kept_runs_on_and_is_charged(fed):
    keep = tfjob("keep", "west-0", runPolicy={"cleanPodPolicy": "None"})
    server = pod_template(2, container="tensorflow", node="west-0")
    keep["spec"]["tfReplicaSpecs"]["PS"]["template"] = server
    job, west = fed.start(queue("kept", 8), in_queue(keep, "kept")), fed["west"]
    for index in range(3):
        west.patch("Pod", f"keep-worker-{index}", END)
    fed.reaches(job, "Completed")
    until(lambda: not west.get("PodGroup", "keep") and used(fed, "kept") == 2)
    fed.hub.delete(job)
    until(lambda: not west.pods("keep") and used(fed, "kept") == 0)


@pytest.mark.long
@needs_training_operator
def test_a_job_that_is_scaled_in_its_member_grows_only_as_far_as_its_queue(fed):
    workers = {"replicas": 1, "template": pod_template(container="pytorch", node="west-0")}
    spec = {
        "pytorchReplicaSpecs": {"Worker": workers},
        "elasticPolicy": {"minReplicas": 1, "maxReplicas": 6},
    }
    elastic = in_queue(manifest("kubeflow.org/v1", "PyTorchJob", "grow", spec=spec), "three")
    job, west = fed.start(queue("three", 3), elastic), fed["west"]
    west.patch("PyTorchJob", "grow", {"spec": {"pytorchReplicaSpecs": {"Worker": {"replicas": 6}}}})

    def held_back():
        gates = [pod["spec"].get("schedulingGates") for pod in west.pods("grow")]
        return len(gates) == 6 and gates.count([{"name": marks.QUOTA_GATE}])

    fed.running(job, pods=3)
    until(lambda: held_back() == 3 and used(fed, "three") == 3)
    fed.apply(queue("three", 5))
    fed.running(job, pods=5)
    assert (held_back(), used(fed, "three")) == (1, 5)


@pytest.mark.long
def test_a_claim_outlasts_attempts_and_goes_with_the_workload(fed):
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    volumes = [{"mountPath": "/checkpoints", "volumeClaim": claim}]
    job = fed.apply(vcjob("saves", volumes=volumes))
    [cluster] = until(lambda: fed.holders("Job", "saves"))
    member = fed[cluster]
    [made] = claims(member)
    bind(member, made)
    fed.running(job)
    fed.cli("cluster", "drain", member.name)
    fed.waiting(job, f"its volumeClaim is in {member.name}")
    fed.cli("cluster", "uncordon", member.name)
    assert fed.running(job) == {"saves": member.name}
    [pod], [kept] = member.pods("saves"), claims(member)
    assert {"claimName": made["metadata"]["name"]} in [
        volume.get("persistentVolumeClaim") for volume in pod["spec"]["volumes"]
    ]
    assert uid(kept) == uid(made)
    fed.hub.delete(job)
    until(lambda: not claims(member))
