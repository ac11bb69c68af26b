import json

import pytest

from hyperfed_sandbox.standin.objects import condition, controller_of
from tests.sandbox.builders import GPU, node, role, training_job
from tests.sandbox.cluster import Cluster

LABEL = "training.kubeflow.org/"


def start(kind, roles, **spec):
    cluster = Cluster()
    cluster.add(kind, training_job(kind, roles, **spec))
    return cluster.run()


def job(cluster):
    [found] = [j for k in ("TFJob", "PyTorchJob", "MPIJob") for j in cluster.objects[k].values()]
    return found


def state(cluster):
    return [c["type"] for c in job(cluster)["status"]["conditions"] if c["status"] == "True"][1:]


def env(pod):
    return {e["name"]: e["value"] for e in pod["spec"]["containers"][0]["env"]}


def test_a_tfjob_gets_pods_services_and_their_addresses():
    cluster = start("TFJob", {"PS": role(), "worker": role(2)})
    names = ["j-ps-0", "j-worker-0", "j-worker-1"]
    assert sorted(cluster.pods) == sorted(cluster.objects["Service"]) == names
    config = json.loads(env(cluster.pods["j-worker-1"])["TF_CONFIG"])
    assert config["task"] == {"type": "worker", "index": 1}
    assert config["cluster"]["ps"] == ["j-ps-0.ns.svc:2222"]
    assert cluster.pods["j-worker-0"]["metadata"]["labels"] == {
        f"{LABEL}job-name": "j",
        f"{LABEL}operator-name": "tfjob-controller",
        f"{LABEL}replica-type": "worker",
        f"{LABEL}replica-index": "0",
        f"{LABEL}job-role": "master",
    }
    assert job(cluster)["status"]["replicaStatuses"]["Worker"]["active"] == 2
    assert not cluster.objects["PodGroup"]


def test_pytorch_pods_learn_their_rank():
    cluster = start("PyTorchJob", {"Master": role(), "Worker": role(2)}, nprocPerNode="4")
    wanted = {"MASTER_ADDR": "j-master-0", "MASTER_PORT": "23456", "RANK": "2", "WORLD_SIZE": "12"}
    assert env(cluster.pods["j-worker-1"]).items() >= wanted.items()
    assert cluster.pods["j-worker-1"]["spec"]["restartPolicy"] == "OnFailure"


def test_an_mpi_launcher_gets_a_host_file_and_nobody_a_service():
    cluster = start("MPIJob", {"Launcher": role(), "Worker": role(2)}, slotsPerWorker=8)
    hosts = cluster.objects["ConfigMap"]["j-config"]["data"]["hostfile"]
    assert hosts == "j-worker-0 slots=8\nj-worker-1 slots=8\n"
    assert env(cluster.pods["j-launcher"])["OMPI_MCA_orte_default_hostfile"] == "/etc/mpi/hostfile"
    assert not cluster.objects["Service"]
    volumes = {
        name: [v["name"] for v in pod["spec"]["volumes"]] for name, pod in cluster.pods.items()
    }
    assert volumes["j-launcher"] == ["mpi-job-config", "mpi-job-kubectl"]
    assert volumes["j-worker-0"] == ["mpi-job-config"]


@pytest.mark.parametrize(
    ("kind", "other", "spec", "ends"),
    [
        ("TFJob", "PS", {}, ["worker-1", "worker-0"]),
        ("TFJob", "PS", {"successPolicy": "AllWorkers"}, ["worker-0", "worker-1"]),
        ("TFJob", "Chief", {}, ["worker-0", "worker-1", "chief-0"]),
        ("PyTorchJob", "Master", {}, ["worker-0", "master-0"]),
        ("PyTorchJob", None, {}, ["worker-0", "worker-1"]),
        ("PyTorchJob", None, {"elasticPolicy": {"minReplicas": 1}}, ["worker-1"]),
        ("MPIJob", "Launcher", {}, ["launcher"]),
    ],
)
def test_a_job_succeeds_with_the_last_of_these_pods(kind, other, spec, ends):
    cluster = start(kind, {"Worker": role(2)} | ({other: role()} if other else {}), **spec)
    for name in ends:
        assert state(cluster) == ["Running"]
        cluster.end_pod(f"j-{name}")
    assert state(cluster) == ["Succeeded"]
    assert job(cluster)["status"]["replicaStatuses"]["Worker"]["succeeded"] == 2


@pytest.mark.parametrize(
    ("policy", "code", "spec", "outcome", "replaced"),
    [
        ("Never", 137, {}, "Failed", False),
        ("Never", 1, {"enableDynamicWorker": True}, "Running", False),
        ("ExitCode", 127, {}, "Failed", False),
        ("ExitCode", 128, {}, "Running", True),
        ("ExitCode", 128, {"runPolicy": {"backoffLimit": 0}}, "Failed", False),
        ("OnFailure", 1, {}, "Running", False),
        ("OnFailure", 1, {"runPolicy": {"backoffLimit": 1}}, "Failed", False),
        ("OnFailure", 1, {"runPolicy": {"backoffLimit": 2}}, "Running", False),
    ],
)
def test_what_a_failed_worker_does(policy, code, spec, outcome, replaced):
    cluster = start("TFJob", {"Worker": role(2, restartPolicy=policy)}, **spec)
    before = cluster.uids()
    assert state(cluster.end_pod("j-worker-1", code)) == [outcome]
    assert (cluster.uids() != before) == replaced


@pytest.mark.parametrize(
    ("policy", "left"),
    [(None, ["j-ps-0", "j-worker-0"]), ("Running", ["j-worker-0"]), ("All", [])],
)
def test_the_end_leaves_what_the_policy_says_until_the_ttl(policy, left):
    run_policy = {"cleanPodPolicy": policy, "ttlSecondsAfterFinished": 60}
    cluster = start("TFJob", {"PS": role(), "Worker": role()}, runPolicy=run_policy)
    cluster.end_pod("j-worker-0").run(59)
    assert sorted(cluster.pods) == sorted(cluster.objects["Service"]) == left
    assert state(cluster) == ["Succeeded"]
    assert not cluster.run(1).objects["TFJob"]


def test_suspending_takes_the_pods_and_resuming_restarts_the_deadline():
    cluster = start("TFJob", {"Worker": role(2)}, runPolicy={"activeDeadlineSeconds": 60}).run(50)
    job(cluster)["spec"]["runPolicy"]["suspend"] = True
    assert (state(cluster.run(50)), cluster.pods) == (["Suspended"], {})
    job(cluster)["spec"]["runPolicy"]["suspend"] = False
    assert state(cluster.run(59)) == ["Running"]
    assert state(cluster.run(1)) == ["Failed"]


def test_a_deleted_pod_comes_back_and_a_surplus_one_goes():
    cluster = start("TFJob", {"Worker": role(3)}).evict("j-worker-0")
    job(cluster)["spec"]["tfReplicaSpecs"]["Worker"]["replicas"] = 2
    assert sorted(cluster.run().bound()) == ["j-worker-0", "j-worker-1"]
    assert state(cluster) == ["Running"]


def test_a_job_that_another_controller_manages_is_left_alone():
    cluster = start(
        "TFJob", {"Worker": role()}, runPolicy={"managedBy": "kueue.x-k8s.io/multikueue"}
    )
    assert "status" not in job(cluster)


PLUGINS = "scheduler-plugins-scheduler"
GANGS = {
    "PodGroup": ("volcano", {"annotations": {"scheduling.k8s.io/group-name": "j"}}),
    "Coscheduling": (PLUGINS, {"labels": {"scheduling.x-k8s.io/pod-group": "j"}}),
    "LegacyCoscheduling": (PLUGINS, {"labels": {"pod-group.scheduling.sigs.k8s.io": "j"}}),
}


@pytest.mark.parametrize("least", [{}, {"nvidia.com/gpu": "3"}])
@pytest.mark.parametrize("kind", GANGS)
def test_a_submitters_group_is_bound_whole_or_not_at_all(kind, least):
    scheduler, metadata = GANGS[kind]
    cluster = Cluster(node("a", 2))
    workers = role(3, scheduler=scheduler, metadata=metadata)
    cluster.add("TFJob", training_job("TFJob", {"Worker": workers}))
    assert (len(cluster.run().pods), cluster.bound()) == (3, {})
    cluster.add(kind, {"metadata": {"name": "j"}, "spec": {"minMember": 3, "minResources": least}})
    assert cluster.run().bound() == {}
    cluster.add("Node", node("b", 1))
    assert len(cluster.run().bound()) == 3
    assert cluster.objects[kind]["j"]["status"]["phase"] == "Running"


@pytest.mark.parametrize("scheduler", ["default-scheduler", "volcano", PLUGINS])
def test_without_a_group_a_job_takes_what_there_is(scheduler):
    cluster = Cluster(node("a", 2))
    cluster.add("TFJob", training_job("TFJob", {"Worker": role(3, scheduler=scheduler)}))
    assert sorted(cluster.run().bound()) == ["j-worker-0", "j-worker-1"]
    why = condition(cluster.pods["j-worker-2"], "PodScheduled")["message"]
    assert "1 Insufficient nvidia.com/gpu" in why


def test_an_unknown_scheduler_binds_nothing():
    cluster = start("TFJob", {"Worker": role(scheduler="scheduler-plugins")})
    assert (list(cluster.pods), cluster.bound(), state(cluster)) == (["j-worker-0"], {}, [])


def test_with_its_gang_flag_the_operator_keeps_a_pod_group_and_waits_for_it():
    cluster = Cluster(node("n", 2), operator_gangs=True)
    roles = {"Master": role(scheduler=""), "Worker": role(2, scheduler="")}
    cluster.add("PyTorchJob", training_job("PyTorchJob", roles))
    group = cluster.run().objects["PodGroup"]["j"]
    assert controller_of(group)["uid"] == cluster.objects["PyTorchJob"]["j"]["metadata"]["uid"]
    assert group["spec"] == {
        "minMember": 3,
        "queue": "default",
        "minResources": {"cpu": "3", GPU: "3"},
    }
    assert not cluster.pods
    cluster.add("Node", node("more", 1))
    assert len(cluster.run().bound()) == 3
    assert cluster.objects["PodGroup"]["j"]["status"]["running"] == 3
    assert not cluster.end_pod("j-master-0").objects["PodGroup"]


def test_with_its_gang_flag_it_overwrites_a_pod_group_but_for_the_queue():
    cluster = Cluster(operator_gangs=True)
    cluster.add("PodGroup", {"metadata": {"name": "j"}, "spec": {"minMember": 9, "queue": "lab"}})
    cluster.add("TFJob", training_job("TFJob", {"Worker": role(2)}))
    spec = cluster.run().objects["PodGroup"]["j"]["spec"]
    assert (spec["minMember"], spec["queue"]) == (2, "lab")
