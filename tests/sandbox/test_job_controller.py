import pytest

from hyperfed_sandbox.standin.node.kubelet import EXIT_CODE, READY, RUN_SECONDS, STOP_SECONDS
from hyperfed_sandbox.standin.volcano.job_controller import MAX_REFUSALS, reconcile_job
from tests.sandbox.builders import GPU, node, pod_spec, task, vcjob
from tests.sandbox.cluster import Cluster

STARTED = ["Pending", "Running"]
RESTARTED = [*STARTED, "Restarting", *STARTED]
W0, W1, W2 = (f"j-worker-{index}" for index in range(3))


def on(event, action, **fields):
    return [{"event": event, "action": action, **fields}]


def replaced(before, after):
    return sorted(name for name in before if after[name] != before[name])


@pytest.mark.parametrize(
    ("job", "exits", "phase"),
    [
        (vcjob(), {W0: 0}, "Running"),
        (vcjob(), {W0: 0, W1: 0}, "Completed"),
        (vcjob(), {W0: 1}, "Running"),
        (vcjob(), {W0: 1, W1: 0}, "Failed"),
        (vcjob(task(minAvailable=1)), {W0: 1, W1: 0}, "Completed"),
        (vcjob(minSuccess=1), {W1: 0}, "Completed"),
        (vcjob(task(minAvailable=1), minSuccess=2), {W0: 1, W1: 0}, "Failed"),
        (vcjob(task("ps", 1), task(minAvailable=1)), {"j-ps-0": 1, W0: 0, W1: 0}, "Failed"),
        (vcjob(task("ps", 1), task(), minAvailable=2), {"j-ps-0": 1, W0: 0, W1: 0}, "Completed"),
        (vcjob(policies=on("PodFailed", "TerminateJob")), {W0: 1}, "Terminated"),
        (vcjob(policies=on("*", "AbortJob")), {W0: 1}, "Aborted"),
        (vcjob(policies=[{"exitCode": 3, "action": "AbortJob"}]), {W0: 3}, "Aborted"),
        (vcjob(policies=[{"exitCode": 3, "action": "AbortJob"}]), {W0: 4}, "Running"),
        (vcjob(policies=on("PodPending", "AbortJob")), {}, "Running"),
        (vcjob(policies=on("PodFailed", "RestartJob"), maxRetry=1), {W0: 1}, "Failed"),
        (
            vcjob(task("ps", 1), task(policies=on("TaskCompleted", "CompleteJob"))),
            {W0: 0, W1: 0},
            "Completed",
        ),
        (
            vcjob(task(policies=on("PodFailed", "CompleteJob")), policies=on("*", "AbortJob")),
            {W0: 1},
            "Completed",
        ),
    ],
)
def test_how_pods_end_decides_the_phase(job, exits, phase):
    cluster = Cluster().submit(job)
    for name, code in exits.items():
        cluster.end_pod(name, code)
    assert cluster.phases[-1] == phase
    if phase != "Running":
        assert sorted(cluster.pods) == sorted(exits)
        assert not cluster.objects["PodGroup"]
        assert not {"succeeded", "failed", "taskStatusCount"} & set(cluster.job["status"])


@pytest.mark.parametrize(
    ("action", "victims"),
    [
        ("RestartPod", [W0]),
        ("RestartPartition", [W0, W1]),
        ("RestartTask", [W0, W1, W2]),
        ("RestartJob", ["j-ps-0", W0, W1, W2]),
    ],
)
def test_a_restart_replaces_its_part_and_counts_once(action, victims):
    workers = task(replicas=3, partitionPolicy={"partitionSize": 2})
    policies = [{"events": ["PodFailed", "PodEvicted"], "action": action}]
    cluster = Cluster().submit(vcjob(task("ps", 1), workers, policies=policies))
    before = cluster.uids()
    cluster.end_pod(W0, 1)
    assert replaced(before, cluster.uids()) == victims
    assert (cluster.phases, cluster.job["status"]["retryCount"]) == (RESTARTED, 1)


@pytest.mark.parametrize("action", ["RestartPod", "RestartJob"])
def test_a_restart_that_is_cut_off_after_its_first_write_is_finished(action):
    cluster = Cluster().submit(vcjob(policies=on("PodFailed", action)))
    before = cluster.uids()
    cluster.pods[W0]["status"]["phase"] = "Failed"
    [[first], *_] = reconcile_job(cluster.job, cluster.job_context(), cluster.now).steps
    cluster.write(first)
    cluster.run()
    assert W0 in replaced(before, cluster.uids())
    assert (cluster.phases, cluster.job["status"]["retryCount"]) == (RESTARTED, 1)


def test_a_deleted_pod_comes_back_alone_without_a_policy():
    cluster = Cluster().submit(vcjob())
    before = cluster.uids()
    assert replaced(before, cluster.evict(W0).uids()) == [W0]
    assert "retryCount" not in cluster.job["status"]


@pytest.mark.parametrize(("room", "phase"), [(True, "Running"), (False, "Aborted")])
def test_a_timeout_lets_an_evicted_pod_recover(room, phase):
    job = vcjob(policies=on("PodEvicted", "AbortJob", timeout="1m30s"))
    cluster = Cluster(node("n0")).submit(job)
    cluster.objects["Node"]["n0"]["spec"]["unschedulable"] = True
    assert cluster.evict(W0).run(89).phases[-1] == "Pending"
    cluster.objects["Node"]["n0"]["spec"]["unschedulable"] = not room
    assert cluster.run(2).phases[-1] == phase


def test_a_pod_that_is_pending_for_too_long_sets_off_its_policy():
    job = vcjob(task(spec=pod_spec(9)), policies=on("PodPending", "TerminateJob", timeout="20s"))
    cluster = Cluster().submit(job)
    assert cluster.run(19).phases == ["Pending"]
    assert cluster.run(1).phases == ["Pending", "Terminating", "Terminated"]


def test_a_gang_that_is_partly_placed_raises_unknown():
    cluster = Cluster(node("n0")).submit(vcjob(policies=on("Unknown", "AbortJob")))
    cluster.objects["Node"]["n0"]["spec"]["unschedulable"] = True
    assert cluster.evict(W0).phases[-1] == "Aborted"


def test_a_crash_loop_raises_task_failed():
    marks = {RUN_SECONDS: "1", EXIT_CODE: "1"}
    looping = task(replicas=1, spec=pod_spec(restartPolicy="OnFailure"), marks=marks, maxRetry=2)
    cluster = Cluster().submit(vcjob(looping, policies=on("TaskFailed", "TerminateJob")))
    assert cluster.run(11).phases == STARTED
    assert cluster.run(1).phases[-1] == "Terminated"


def test_abort_waits_for_pods_and_resume_keeps_those_that_ended():
    cluster = Cluster().submit(vcjob(task(marks={STOP_SECONDS: "5"})))
    before = cluster.end_pod(W0).uids()
    assert cluster.command("AbortJob").phases[-1] == "Aborting"
    assert cluster.run(6).phases[-1] == "Aborted"
    assert cluster.command("ResumeJob").phases[-3:] == ["Restarting", *STARTED]
    assert replaced(before, cluster.uids()) == [W1]
    assert cluster.job["status"]["retryCount"] == 1


def test_a_finished_job_ignores_commands():
    cluster = Cluster().submit(vcjob()).command("CompleteJob").command("ResumeJob")
    assert cluster.command("RestartJob").phases == [*STARTED, "Completing", "Completed"]
    assert not cluster.objects["Command"]


@pytest.mark.parametrize(("action", "stays"), [("CompleteJob", False), ("AbortJob", True)])
def test_the_ttl_deletes_a_finished_job_but_no_aborted_one(action, stays):
    cluster = Cluster().submit(vcjob(ttlSecondsAfterFinished=60)).command(action)
    assert cluster.run(59).job
    assert bool(cluster.run(1).job) == stays


@pytest.mark.parametrize(("iteration", "starts"), [("any", True), ("all", False)])
def test_a_task_waits_for_those_it_depends_on(iteration, starts):
    first = [task(name, 1, marks={READY: "false"}) for name in "ab"]
    last = task(replicas=1, dependsOn={"name": ["a", "b"], "iteration": iteration})
    cluster = Cluster().submit(vcjob(*first, last, minAvailable=2))
    assert W0 not in cluster.pods
    assert (W0 in cluster.mark("j-a-0", {READY: "true"}).pods) == starts
    assert W0 in cluster.end_pod("j-b-0").pods


def test_scaling_touches_only_the_highest_indices_and_evicts_nothing():
    job = vcjob(plugins={"svc": []}, policies=on("PodEvicted", "AbortJob"))
    cluster = Cluster().submit(job)
    first = cluster.uids()[W0]
    for size in (3, 1):
        cluster.job["spec"]["minAvailable"] = size
        cluster.job["spec"]["tasks"][0].update(replicas=size, minAvailable=size)
        assert sorted(cluster.run().pods) == [W0, W1, W2][:size]
        assert cluster.group["spec"]["minMember"] == size
        assert cluster.objects["ConfigMap"]["j-svc"]["data"]["VC_WORKER_NUM"] == str(size)
    assert (cluster.uids()[W0], cluster.phases[-1]) == (first, "Running")


def test_a_job_waits_for_the_pods_of_an_earlier_one_of_its_name():
    cluster = Cluster().submit(vcjob(policies=on("PodEvicted", "AbortJob")))
    old = cluster.uids()
    del cluster.objects["Job"]["j"]
    assert cluster.submit(vcjob(policies=on("PodEvicted", "AbortJob"))).uids() == old
    assert cluster.phases[-1] == "Pending"
    assert replaced(old, cluster.evict(W0).evict(W1).uids()) == [W0, W1]
    assert cluster.phases[-1] == "Running"


def test_a_job_whose_writes_are_always_refused_is_terminated():
    cluster = Cluster().submit(vcjob())
    cluster.refusals = MAX_REFUSALS + 1
    assert cluster.run().phases[-1] == "Terminated"


def test_a_gpu_that_is_only_a_limit_is_missing_from_the_minimum():
    spec = pod_spec()
    spec["containers"][0]["resources"]["requests"] = {"memory": "1Gi"}
    minimum = Cluster().submit(vcjob(task(spec=spec))).group["spec"]["minResources"]
    assert GPU not in minimum
    assert (minimum["memory"], minimum["limits.cpu"], minimum["count/pods"]) == ("2Gi", "2", "2")
