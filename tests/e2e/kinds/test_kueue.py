"""Jobs run in a member that has Kueue and no Volcano, beside one that has Volcano."""

import pytest

from hyperfed_sandbox.standin.kubeflow.job import FLAVOURS
from tests.e2e.builders import GPU, manifest, nodes, pod_template, vcjob
from tests.e2e.federation import federation
from tests.support import REFERENCE, until

pytestmark = pytest.mark.long

UPSTREAM = REFERENCE / "upstream"
QUEUE_NAME = "kueue.x-k8s.io/queue-name"
KUEUE = {
    "integrations": ["Job", "PyTorchJob", "JobSet", "TrainJob"],
    "resourceFlavors": [{"name": name, "nodeLabels": {"pool": name}} for name in ("old", "new")],
    "clusterQueues": [
        {
            "name": "team",
            "flavors": [
                {"name": "old", "nominalQuota": {GPU: 4}},
                {"name": "new", "nominalQuota": {GPU: 4}},
            ],
            "preemption": {"withinClusterQueue": "LowerPriority"},
        }
    ],
}
CLUSTERS = {
    # Kueue would choose the first flavor, all of whose GPUs are in use.
    "lyon": [nodes(1, labels={"pool": "old"}, used={GPU: "8"}), nodes(1, labels={"pool": "new"})],
    "oslo": [nodes(2)],
}


@pytest.fixture(scope="module", params=["our-crds", "real-crds"])
def fleet(request, tmp_path_factory):
    folder, options = tmp_path_factory.mktemp("kueue"), {}
    if request.param == "real-crds":
        if not (UPSTREAM / "crds").is_dir():
            pytest.skip("upstream's CRDs are absent")
        (options := {"crds": folder / "crds"})["crds"].mkdir()
        for path in (*UPSTREAM.glob("crds/member/*"), *UPSTREAM.glob("crds/extra/kueue.*")):
            (options["crds"] / path.name).symlink_to(path)
    fields = {"lyon": {"volcano": False, "gangScheduler": "none", "kueue": KUEUE}}
    with federation(folder, CLUSTERS, fields=fields, **options) as running:
        yield running


@pytest.fixture
def fed(fleet):
    yield fleet
    fleet.reset()
    until(lambda: not fleet["lyon"].list("Workload"))
    assert not fleet.new_tracebacks()


def batch_job(name, pods, only="", **spec):
    spec |= {"parallelism": pods, "template": pod_template(restartPolicy="Never")}
    return in_cluster(manifest("batch/v1", "Job", name, spec=spec), only)


def kubeflow_job(kind, container):
    roles = {"Worker": {"replicas": 3, "template": pod_template(container=container)}}
    job = manifest("kubeflow.org/v1", kind, "train", spec={FLAVOURS[kind].field: roles})
    return in_cluster(job, "lyon")


def in_cluster(job, name):
    job["metadata"]["annotations"] = {"hyperfed.io/cluster-names": name} if name else {}
    return job


def cluster_of(fed, job):
    return fed.status(job).children[0].cluster


def workload(fed):
    [only] = fed["lyon"].list("Workload")
    return only


def test_a_pytorchjob_is_admitted_in_the_flavor_that_has_room(fed):
    job = fed.apply(kubeflow_job("PyTorchJob", "pytorch"))
    fed.running(job, pods=3)
    assert fed["lyon"].get("PyTorchJob", "train")["metadata"]["labels"][QUEUE_NAME] == "default"
    assert {pod["spec"]["nodeSelector"]["pool"] for pod in fed["lyon"].pods("train")} == {"new"}


def trainjob(name, pods):
    trainer = {"numNodes": pods, "resourcesPerNode": {"limits": {GPU: "1"}}}
    notes = {"metadata": pod_template()["metadata"]}
    patch = {"replicatedJobs": [{"name": "node", "template": {"spec": {"template": notes}}}]}
    spec = {
        "runtimeRef": {"name": "torch-distributed"},
        "trainer": trainer,
        "runtimePatches": [
            {"manager": "example.com/test", "trainingRuntimeSpec": {"template": {"spec": patch}}}
        ],
    }
    return manifest("trainer.kubeflow.org/v1alpha1", "TrainJob", name, spec=spec)


def jobset(name, pods):
    jobs = [{"name": "node", "template": {"spec": batch_job(name, pods, completions=pods)["spec"]}}]
    return manifest("jobset.x-k8s.io/v1alpha2", "JobSet", name, spec={"replicatedJobs": jobs})


@pytest.mark.parametrize("fleet", ["our-crds"], indirect=True)
@pytest.mark.parametrize("build", [trainjob, jobset])
def test_a_job_of_batch_jobs_is_queued_whole(fed, build):
    lyon = fed["lyon"]
    first = fed.apply(in_cluster(build("first", 3), "lyon"))
    fed.running(first, pods=3)
    admitted = workload(fed)["metadata"]
    assert admitted["ownerReferences"][0]["kind"] == build("first", 3)["kind"]
    second = fed.apply(in_cluster(build("second", 2), "lyon"))
    fed.waiting(second, "from ClusterQueue team, which uses 3 of its 4 and has 1 available")
    for active, phase in ((False, "Suspended"), (True, "Running")):
        lyon.patch("Workload", admitted["name"], {"spec": {"active": active}})
        fed.reaches(first, phase)
        if not active:
            fed.running(second, pods=2)
            fed.finish(second)
    fed.running(first, pods=3)
    assert {pod["spec"]["nodeSelector"]["pool"] for pod in lyon.pods("first")} == {"new"}
    status = fed.finish(first)
    assert (status.children[0].attempt, status.gang.restarts) == (1, 0)


def test_over_the_quota_a_job_waits_with_numbers_or_goes_elsewhere(fed):
    first = fed.apply(batch_job("first", 3, "lyon"))
    fed.running(first, pods=3)
    second, free = fed.apply(batch_job("second", 2, "lyon")), fed.apply(batch_job("free", 2))
    fed.waiting(second, "from ClusterQueue team, which uses 3 of its 4 and has 1 available")
    fed.running(free, pods=2)
    assert cluster_of(fed, free) == "oslo"
    fed.finish(first)
    fed.running(second, pods=2)


def test_an_eviction_moves_the_job_and_spends_no_restart(fed):
    lyon = fed["lyon"]
    job = fed.apply(batch_job("job", 4))
    fed.running(job, pods=4)
    assert cluster_of(fed, job) == "lyon"
    lyon.create({"kind": "PriorityClass", "metadata": {"name": "urgent"}, "value": 10})
    local = batch_job("local", 4)
    local["spec"]["template"]["spec"] |= {
        "priorityClassName": "urgent",
        "nodeSelector": {"pool": "new"},
    }
    lyon.request("POST", "/apis/batch/v1/namespaces/default/jobs", local)
    until(lambda: cluster_of(fed, job) == "oslo")
    fed.running(job, pods=4)
    status = fed.status(job)
    assert status.gang.restarts == 0
    assert any("evicted by Kueue in lyon: Preempted" in event.message for event in status.events)
    until(lambda: len(lyon.pods("local")) == 4)
    lyon.kubectl("delete", "job", "local")


def test_it_outlasts_an_edit_and_a_deactivation(fed):
    job = fed.apply(batch_job("job", 2, "lyon", completions=10))
    fed.running(job, pods=2)
    fed.apply(batch_job("job", 3, "lyon", completions=10))
    until(lambda: any(w["spec"]["podSets"][0]["count"] == 3 for w in fed["lyon"].list("Workload")))
    fed.running(job, pods=3)
    for active, phase in ((False, "Suspended"), (True, "Running")):
        name = workload(fed)["metadata"]["name"]
        fed["lyon"].patch("Workload", name, {"spec": {"active": active}})
        fed.reaches(job, phase)
    status = fed.status(job)
    assert (status.children[0].attempt, status.gang.restarts) == (1, 0)


def test_a_drained_queue_takes_the_job_back_for_the_rest_of_its_work(fed):
    lyon = fed["lyon"]
    job = fed.apply(batch_job("job", 2, "lyon", completions=4))
    fed.running(job, pods=2)
    fed.end(job)
    until(lambda: fed.status(job).succeeded == 2)
    lyon.patch("ClusterQueue", "team", {"spec": {"stopPolicy": "HoldAndDrain"}})
    fed.waiting(job, "its ClusterQueue team is stopped")
    lyon.patch("ClusterQueue", "team", {"spec": {"stopPolicy": "None"}})
    until(lambda: any(w["spec"]["podSets"][0]["count"] for w in lyon.list("Workload")))
    until(lambda: lyon.get("BatchJob", "job")["status"].get("ready") == 2)
    assert lyon.get("BatchJob", "job")["status"]["succeeded"] == 2
    assert fed.finish(job).gang.restarts == 0


def test_what_kueue_cannot_run_is_told_why(fed):
    tf = fed.apply(kubeflow_job("TFJob", "tensorflow"))
    volcano = fed.apply(in_cluster(vcjob("v"), "lyon"))
    fed.waiting(tf, "has no gang scheduler")
    fed.waiting(volcano, "it runs Kueue, which can't queue Volcano's Job")
    assert not fed["lyon"].list("TFJob")
