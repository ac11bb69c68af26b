"""The stand-in for Kueue admits, preempts, evicts and requeues as Kueue does, in virtual time."""

import itertools
from collections import defaultdict

import pytest

from hyperfed.errors import InvalidError
from hyperfed.fleet import load_fleet
from hyperfed.fleet.kueue import Kueue as FleetKueue
from hyperfed_sandbox.standin.kueue import jobs, upkeep
from hyperfed_sandbox.standin.kueue.scheduler import Objects, schedule
from hyperfed_sandbox.standin.kueue.workloads import JOB_UID, QUEUE_NAME, holds
from hyperfed_sandbox.standin.objects import condition, key_of, timestamp

GPU = "nvidia.com/gpu"
PRIORITIES = {"high": {"value": 10}}


def queue(name="team", gpus=8, **fields):
    quotas = gpus if isinstance(gpus, dict) else {"default": gpus}
    flavors = [{"name": flavor, "nominalQuota": {GPU: n}} for flavor, n in quotas.items()]
    return {"name": name, "localQueues": [f"default/{name}"], "flavors": flavors, **fields}


class Cluster:
    def __init__(self, *queues, **fields):
        self.now, self.store, self._uids = 1e9, defaultdict(dict), itertools.count()
        for obj in FleetKueue(clusterQueues=list(queues or [queue()]), **fields).objects([GPU]):
            self._put(obj["kind"], obj)

    def _put(self, kind, obj):
        stamps = {"uid": f"u{next(self._uids)}", "creationTimestamp": timestamp(self.now)}
        self.store[kind][key_of(obj)] = obj | {"metadata": stamps | obj["metadata"]}

    def _named(self, kind):
        return {name: obj for (_, name), obj in self.store[kind].items()}

    def _objects(self):
        queues, flavors = self._named("ClusterQueue"), self._named("ResourceFlavor")
        workloads, spaces = list(self.store["Workload"].values()), {"default": {"metadata": {}}}
        return Objects(workloads, self.store["LocalQueue"], queues, {}, flavors, spaces)

    def _plans(self):
        yield upkeep.reconcile_workloads(self._objects(), 1800, self.now)
        context = jobs.Context(self._named("ResourceFlavor"), PRIORITIES, {})
        for name, obj in self._named(jobs.BATCH_JOB).items():
            job = jobs.Job(jobs.BATCH_JOB, obj)
            yield jobs.reconcile_job(job, self.workload(name), context, self.now)
        yield schedule(self._objects(), self.now)

    def settle(self, seconds=1):
        self.now += seconds
        for _ in range(30):
            wrote = False
            for write in (w for plan in self._plans() for step in plan.steps for w in step):
                wrote = True
                self._put(write.kind, write.obj)
                if write.verb == "delete":
                    del self.store[write.kind][key_of(write.obj)]
            if not wrote:
                return
        raise AssertionError("it never comes to rest")

    def submit(self, name, pods, to="team", labels=(), notes=(), gpu=GPU, **pod):
        pod |= {"containers": [{"name": "main", "resources": {"limits": {gpu: "1"}}}]}
        own = {f"kueue.x-k8s.io/{key}": value for key, value in dict(labels).items()}
        metadata = {"labels": own | {QUEUE_NAME: to}, "annotations": dict(notes)}
        obj = {
            "metadata": {"name": name, "namespace": "default", **metadata},
            "spec": {"parallelism": pods, "template": {"spec": pod}},
        }
        self._put(jobs.BATCH_JOB, jobs.defaults(jobs.Job(jobs.BATCH_JOB, obj), False))
        self.settle()

    def job(self, name):
        return self.store[jobs.BATCH_JOB]["default", name]

    def workload(self, name):
        own = {w["metadata"]["labels"][JOB_UID]: w for w in self.store["Workload"].values()}
        return own.get(self.job(name)["metadata"]["uid"])

    def running(self):
        return [n for n, job in self._named(jobs.BATCH_JOB).items() if not job["spec"]["suspend"]]

    def why(self, name):
        return condition(self.workload(name), "QuotaReserved")["message"]


def test_a_job_waits_for_quota_and_a_smaller_one_passes_it():
    cluster = Cluster()
    for name, pods in (("first", 6), ("second", 4), ("third", 2)):
        cluster.submit(name, pods)
    assert cluster.running() == ["first", "third"]
    assert f"insufficient unused quota for {GPU} in flavor default" in cluster.why("second")
    cluster.job("first")["status"] = {"conditions": [{"type": "Complete", "status": "True"}]}
    cluster.settle()
    assert holds(cluster.workload("first"), "Finished")
    assert "second" in cluster.running()


def test_strict_fifo_lets_none_pass():
    cluster = Cluster(queue(queueingStrategy="StrictFIFO"))
    for name, pods in (("first", 6), ("second", 4), ("third", 2)):
        cluster.submit(name, pods)
    assert cluster.running() == ["first"]


def test_what_is_missing_is_named():
    cluster = Cluster()
    cluster.submit("lost", 1, to="nowhere")
    cluster.submit("amd", 1, gpu="amd.com/gpu")
    cluster.submit("classless", 1, labels={"priority-class": "none"})
    assert cluster.why("lost") == "LocalQueue nowhere doesn't exist"
    assert "resource amd.com/gpu unavailable in ClusterQueue" in cluster.why("amd")
    assert (cluster.workload("classless"), cluster.running()) == (None, [])


def test_the_first_flavor_that_the_affinity_allows_is_written_into_the_job():
    flavors = [{"name": name, "nodeLabels": {"pool": name}} for name in "ab"]
    cluster = Cluster(queue(gpus={"a": 4, "b": 8}), resourceFlavors=flavors)
    cluster.submit("picky", 1, nodeSelector={"pool": "b"})
    cluster.submit("unrelated", 4, nodeSelector={"zone": "x"})
    cluster.submit("late", 1)
    pods = (cluster.job(name)["spec"]["template"]["spec"] for name in cluster.running())
    assert [pod["nodeSelector"]["pool"] for pod in pods] == ["b", "a", "b"]


def test_preemption_stops_the_victim_restores_it_and_waits_for_its_pods():
    flavor = {"name": "default", "nodeLabels": {"pool": "a"}}
    preemption = {"withinClusterQueue": "LowerPriority"}
    cluster = Cluster(queue(preemption=preemption), resourceFlavors=[flavor])
    cluster.submit("old", 4)
    cluster.submit("new", 4)
    cluster.job("new")["status"] = {"active": 4}
    cluster.submit("urgent", 4, labels={"priority-class": "high"})
    assert cluster.running() == ["old"]
    assert condition(cluster.workload("new"), "Evicted")["reason"] == "Preempted"
    assert "nodeSelector" not in cluster.job("new")["spec"]["template"]["spec"]
    cluster.job("new")["status"] = {}
    cluster.settle()
    assert cluster.running() == ["old", "urgent"]
    assert holds(cluster.workload("new"), "Requeued")


@pytest.mark.parametrize(("policy", "runs"), [("Never", "borrower"), ("Any", "owner")])
def test_lent_quota_is_reclaimed_only_by_policy(policy, runs):
    lender = queue("lender", cohort="all", preemption={"reclaimWithinCohort": policy})
    cluster = Cluster(queue(cohort="all"), lender)
    cluster.submit("borrower", 12)
    cluster.submit("owner", 8, to="lender")
    assert cluster.running() == [runs]


def test_partial_admission_shrinks_the_job():
    cluster = Cluster()
    cluster.submit("wide", 20, notes={jobs.MIN_PARALLELISM: "5"})
    assert (cluster.running(), cluster.job("wide")["spec"]["parallelism"]) == (["wide"], 8)


def test_a_resized_job_is_stopped_and_gets_a_new_workload():
    cluster = Cluster()
    cluster.submit("job", 4)
    cluster.job("job")["spec"]["parallelism"] = 9
    cluster.settle()
    assert cluster.running() == []
    assert "insufficient quota" in cluster.why("job")


@pytest.mark.parametrize(("policy", "meanwhile"), [("Hold", ["job"]), ("HoldAndDrain", [])])
def test_a_stopped_queue_drains_only_if_told_to(policy, meanwhile):
    cluster = Cluster()
    cluster.submit("job", 4)
    for now, runs in ((policy, meanwhile), ("None", ["job"])):
        cluster.store["ClusterQueue"]["", "team"]["spec"]["stopPolicy"] = now
        cluster.settle()
        assert cluster.running() == runs


def test_pods_that_are_not_ready_in_time_are_evicted_and_back_off():
    cluster = Cluster()
    cluster.submit("job", 4)
    cluster.settle(1800)
    assert condition(cluster.workload("job"), "Evicted")["reason"] == "PodsReadyTimeout"
    cluster.settle(59)
    assert cluster.running() == []
    cluster.settle(1)
    assert cluster.running() == ["job"]


def test_a_job_past_its_execution_time_is_deactivated():
    cluster = Cluster()
    cluster.submit("job", 4, labels={"max-exec-time-seconds": "10"})
    cluster.settle(10)
    reason = condition(cluster.workload("job"), "Evicted")["reason"]
    assert (cluster.running(), reason) == ([], "DeactivatedDueToMaximumExecutionTimeExceeded")


def test_the_queue_of_a_running_job_cannot_change():
    cluster = Cluster()
    cluster.submit("job", 4)
    old, new = (jobs.Job(jobs.BATCH_JOB, cluster.job("job")) for _ in range(2))
    new.labels[QUEUE_NAME] = "other"
    assert jobs.update_faults(old, new) == [f"metadata.labels[{QUEUE_NAME}]: field is immutable"]


@pytest.mark.parametrize(
    ("fields", "fault"),
    [
        ("flavors: [{name: h100, nominalQuota: {cpu: 1}}]", "there is no flavor h100"),
        ("flavors: [{nominalQuota: {cpu: 1}, lendingLimit: {cpu: 1}}]", "needs a cohort"),
        ("flavors: [{nominalQuota: {cpu: 1}}], localQueues: [main]", "not a namespace and a name"),
    ],
)
def test_a_fault_in_the_fleet_file_is_named(tmp_path, fields, fault):
    text = "clusters: [{name: a, kueue: {clusterQueues: [{name: team, FIELDS}]}}]"
    (path := tmp_path / "fleet.yaml").write_text(text.replace("FIELDS", fields))
    with pytest.raises(InvalidError, match=fault):
        load_fleet(path)


@pytest.mark.parametrize("kind", jobs.KINDS)
def test_a_labelled_job_of_each_kind_is_suspended(kind):
    job = jobs.Job(kind, jobs.sample(kind))
    assert not job.suspended
    spec = jobs.defaults(job, False)["spec"]
    assert (spec["runPolicy"] if kind in ("PyTorchJob", "TFJob") else spec)["suspend"] is True
