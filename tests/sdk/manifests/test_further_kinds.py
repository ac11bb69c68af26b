"""Tests the checks on Kubeflow's jobs and the other kinds that run whole."""

import pytest

from hyperfed.manifests import check
from tests.sdk.manifests.builders import fault, load_faults, warnings, with_metadata
from tests.sdk.manifests.kinds import (
    batch_job,
    clique,
    clique_set,
    jobset,
    leader_worker_set,
    mpijob,
    one_of_each,
    pod,
    pytorchjob,
    ray_cluster,
    ray_job,
    replicas,
    set_job,
    tfjob,
)
from tests.support import REFERENCE, needs_reference

TF = replicas(1, "tensorflow")
AFTER_LATER = set_job("a", dependsOn=[{"name": "b", "status": "Ready"}])
AUTOSCALER = {"autoscalerOptions": {"resources": 1}}
FAULTS = [
    (tfjob({}), "spec.tfReplicaSpecs: must not be empty"),
    (tfjob({"Worker": replicas(1)}), "needs a container named tensorflow"),
    (tfjob({"Chief": TF, "Master": TF}), "can't stand beside Chief"),
    (tfjob({"Worker": TF, "worker": TF}), "Worker is given twice"),
    (tfjob({"Worker": replicas(100_001, "tensorflow")}), "over the limit of 100,000"),
    (tfjob(runPolicy={"schedulingPolicy": {"minAvailable": 3}}), "more than the job's 2 pods"),
    (tfjob(runPolcy={}), "did you mean runPolicy?"),
    (with_metadata(tfjob(), name="x" * 60), "metadata.name"),
    (pytorchjob({"Master": replicas(2, "pytorch")}), "Master.replicas: must be given as 1"),
    (pytorchjob({"Workers": replicas(1, "pytorch")}), "did you mean Worker?"),
    (pytorchjob(elasticPolicy={"minReplicas": 3, "maxReplicas": 2}), "more than maxReplicas"),
    (mpijob({"Worker": replicas(2)}), "Launcher: is required"),
    (mpijob(runLauncherAsWorker=True), "is a field of kubeflow.org/v2beta1"),
    (mpijob(version="v2beta1", mainContainer="main"), "is a field of kubeflow.org/v1"),
    (batch_job(template=pod()), "must be OnFailure or Never"),
    (batch_job(backoffLimitPerIndex=1), "needs completionMode: Indexed"),
    (batch_job(selector={"matchLabels": {"a": "b"}}), "needs manualSelector"),
    (jobset(set_job(), set_job()), "'workers' is used twice"),
    (jobset(AFTER_LATER, set_job("b")), "there is no earlier replicatedJob 'b'"),
    (jobset(coordinator={"replicatedJob": "workers", "jobIndex": 1}), "must be below 1"),
    (ray_cluster(minReplicas=3, maxReplicas=2), "more than maxReplicas"),
    (ray_job(rayClusterSpec=ray_cluster()["spec"] | AUTOSCALER), "must be a mapping"),
    (ray_job(clusterSelector={"team": "x"}), "needs the name of a RayCluster"),
    (ray_job(clusterSelector={"ray.io/cluster": "x"}, backoffLimit=1), "must be 0 beside"),
    (leader_worker_set(workerTemplate=pod(restartPolicy="Never")), "must be Always"),
    (leader_worker_set(size=8, subGroupPolicy={"subGroupSize": 3}), "must divide the size"),
    (clique_set(clique("a", startsAfter=["b"]), clique("b", startsAfter=["a"])), "a cycle"),
    (clique_set(clique(minAvailable=3)), "more than replicas"),
]
WARNINGS = [
    (tfjob({"Wroker": TF}), "did you mean Worker?"),
    (batch_job(paralelism=2), "will take the job (did you mean parallelism?)"),
    (batch_job(managedBy="kueue.x-k8s.io/multikueue"), "takes MultiKueue's place"),
    (ray_cluster(minReplicas=3, maxReplicas=4), "so it counts as 3"),
]


@pytest.mark.parametrize("obj", one_of_each(), ids=lambda obj: obj["kind"])
def test_accepted_and_stable(obj):
    normal, found = check(obj)
    assert (check(normal)[0], found) == (normal, [])


@pytest.mark.parametrize(("obj", "expected"), FAULTS, ids=[text for _, text in FAULTS])
def test_faults(obj, expected):
    assert expected in fault(obj)


@pytest.mark.parametrize(("obj", "expected"), WARNINGS, ids=[text for _, text in WARNINGS])
def test_warnings(obj, expected):
    [only] = warnings(obj)
    assert expected in only


def test_a_job_read_from_a_cluster_loses_that_clusters_uid():
    labels = {"batch.kubernetes.io/controller-uid": "1234"}
    template = pod(restartPolicy="Never") | {"metadata": {"labels": labels | {"team": "a"}}}
    spec = check(batch_job(selector={"matchLabels": labels}, template=template))[0]["spec"]
    assert "selector" not in spec
    assert spec["template"]["metadata"]["labels"] == {"team": "a"}


SLIPS = """\
apiVersion: kubeflow.org/v1
kind: TFJob
metadata: {name: slips}
spec:
  tfReplicaSpecs:
    Chief:
      template:
        spec:
        containers:
        - name: tensorflow
          image: train:1
          resources:
            requests:
            memory: 1Gi
"""


def test_one_slip_of_indentation_hides_no_other(tmp_path):
    (path := tmp_path / "a.yaml").write_text(SLIPS)
    assert [(p.line, p.message) for p in load_faults(path)] == [
        (9, "containers belongs under spec"),
        (14, "a resource belongs under limits or requests"),
    ]


@needs_reference
def test_the_published_misindented_tfjob():
    path = REFERENCE / "manifests/refused/kubeflow--vsphere-guide-misindented-tfjob.yaml"
    problems = load_faults(path)
    assert [(p.line, p.path.removeprefix("spec.tfReplicaSpecs.")) for p in problems] == [
        (28, "Worker.template.spec.containers[0].resources[nvidia.com/gpu]"),
        (35, "PS.template.containers"),
        (51, "PS.template.containers[0].resources.cpu"),
    ]
    assert {problem.hint for problem in problems} == {"is this indented too little?"}
