"""Tests members with real API servers and our own CRDs."""

import asyncio
import json
import re

import psutil
import pytest
import yaml

from hyperfed.errors import ConflictError, HyperfedError, InvalidError, NotFoundError
from hyperfed.fleet import Fleet
from hyperfed.fleet.device_objects import TENANTS
from hyperfed.kube import KubeClient, KubeError, pod_exec, pod_port_forward
from hyperfed_sandbox import Sandbox
from hyperfed_sandbox.members import local_members
from hyperfed_sandbox.standin.crds import volcano_crds
from hyperfed_sandbox.standin.node.kubelet import RUN_SECONDS, STOP_SECONDS
from tests.sandbox.api import Namespace
from tests.sandbox.builders import GPU, pod_spec, role, task, training_job, vcjob
from tests.support import eventually

RESOURCES = {"cpu": "96", "memory": "1Ti", GPU: "8"}
BUSY = {
    "resources": RESOURCES,
    "labels": {"pool": "busy"},
    "taints": [{"key": "team", "value": "a", "effect": "NoSchedule"}],
    "used": {GPU: "6", "pods": "2"},
}
FLEET = Fleet.model_validate(
    {
        "clusters": [
            {
                "name": "a",
                "gangScheduler": "scheduler-plugins",
                "nodes": [{"count": 4, "resources": RESOURCES}, BUSY],
            },
            {"name": "b", "nodes": [{"resources": RESOURCES, "unschedulable": True}]},
        ]
    }
)
ONE = Fleet(clusters=FLEET.clusters[:1])


@pytest.fixture(scope="module")
def sandbox(tmp_path_factory):
    folder = tmp_path_factory.mktemp("members")
    with local_members(folder, FLEET):
        yield Sandbox(folder)


@pytest.fixture
async def space(sandbox, request):
    name = re.sub(r"[\W_]", "-", request.node.name)[:60].strip("-")
    async with await KubeClient.open(sandbox.kubeconfig("a")) as client:
        yield await Namespace(client, name).open()


async def test_each_member_has_its_own_nodes(sandbox, space):
    assert await space.names("Node") == [f"a-{index}" for index in range(5)]
    async with await KubeClient.open(sandbox.kubeconfig("b")) as client:
        [node] = await Namespace(client, "").list("Node")
    assert node["spec"] == {"unschedulable": True}
    assert node["status"]["allocatable"] == RESOURCES | {"pods": "110"}


def test_everything_listens_on_loopback_only(sandbox):
    sockets = [s for p in sandbox.parts() for s in psutil.Process(sandbox.pid(p)).net_connections()]
    assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


async def test_other_tenants_hold_what_the_fleet_says(space):
    assert await Namespace(space.client, TENANTS).names("Pod") == ["a-4-0", "a-4-1"]
    spec = pod_spec(nodeSelector={"pool": "busy"}, tolerations=[{"operator": "Exists"}])
    await space.create("Job", vcjob(task(replicas=3, spec=spec)))
    await space.event("Unschedulable", "2 Schedulable, 1 Unschedulable")
    await space.reaches("Pending", pending=3)


async def test_a_job_runs_to_its_end_and_its_ttl_takes_all_away(space):
    plugins = {"mpi": ["--master=worker"], "env": []}
    await space.create("Job", vcjob(ttlSecondsAfterFinished=0, plugins=plugins))
    await space.reaches("Running", running=2)
    assert await space.names("Secret") == ["j-ssh"]
    for pod in await space.names("Pod"):
        await space.end_pod(pod)
    for kind in ("Job", "Pod", "PodGroup", "Service", "ConfigMap", "Secret", "NetworkPolicy"):
        await space.holds(kind, [])


@pytest.mark.parametrize(
    ("kind", "leader", "pod"),
    [
        ("TFJob", "Chief", "j-chief-0"),
        ("PyTorchJob", "Master", "j-master-0"),
        ("MPIJob", "Launcher", "j-launcher"),
    ],
    ids=["tf", "pytorch", "mpi"],
)
async def test_a_kubeflow_gang_runs_to_its_end(space, kind, leader, pod):
    async def running():
        return (await space.get("Coscheduling", "j")).get("status", {}).get("running") == 3

    metadata = {"labels": {"scheduling.x-k8s.io/pod-group": "j"}}
    gang = {"scheduler": "scheduler-plugins-scheduler", "metadata": metadata}
    roles = {leader: role(**gang), "Worker": role(2, **gang)}
    await space.create(kind, training_job(kind, roles, runPolicy={"ttlSecondsAfterFinished": 0}))
    await space.event("FailedScheduling", "PodGroup not found")
    await space.create("Coscheduling", {"metadata": {"name": "j"}, "spec": {"minMember": 3}})
    await eventually(running)
    await space.end_pod(pod)
    for gone in (kind, "Pod", "Service", "ConfigMap"):
        await space.holds(gone, [])


async def test_without_run_commands_init_containers_pass_and_exec_is_refused(space):
    waiting = {"name": "init", "image": "none", "command": ["sleep", "600"]}
    await space.create("Job", vcjob(task(replicas=1, spec=pod_spec(initContainers=[waiting]))))
    await space.reaches("Running", running=1)
    pod = (space.client, space.name, "j-worker-0")
    async with pod_exec(*pod, ["true"], container="main") as process:
        with pytest.raises(KubeError, match=r"--run-commands.*without that flag"):
            await process.communicate()
    with pytest.raises(KubeError, match=r"--run-commands.*without that flag"):
        async with pod_port_forward(*pod, 80):
            pass


async def test_a_slow_pod_is_seen_to_terminate(space):
    await space.create("Job", vcjob(task(replicas=1, marks={STOP_SECONDS: "inf"})))
    await space.reaches("Running")
    await space.command("TerminateJob")
    await space.reaches("Terminating", terminating=1)
    patch = {"metadata": {"annotations": {STOP_SECONDS: "0"}}}
    await space.client.patch(space.path("Pod", "j-worker-0"), patch)
    await space.reaches("Terminated")


async def test_refused_pods_leave_an_event_and_are_tried_again(space):
    await space.create("Job", vcjob(task(spec=pod_spec(serviceAccountName="late"))))
    event = await space.event("FailedCreate", '"late" not found')
    assert event["involvedObject"]["kind"] == "Job"
    await space.create("ServiceAccount", {"metadata": {"name": "late"}})
    await space.reaches("Running")


async def test_admission_wants_an_open_queue_and_allows_scaling(space):
    with pytest.raises(KubeError, match="unable to find job queue"):
        await space.create("Job", vcjob(queue="team"))
    with pytest.raises(KubeError, match="not a well-formed job"):
        await space.create("Job", vcjob(tasks="many"))
    await space.open_queue("team")
    await space.create("Job", vcjob(queue="team"))
    scale = [{"op": "replace", "path": "/spec/tasks/0/replicas", "value": 3}]
    await space.client.patch(space.path("Job", "j"), scale, kind="json")
    await space.reaches("Running", running=3)
    await space.command("CloseQueue", "Queue", "team")
    await space.holds("Command", [])
    with pytest.raises(KubeError, match="team is Closing"):
        await space.create("Job", vcjob(queue="team", name="k"))


async def test_admission_covers_templates_names_pod_groups_pods_and_queues(space):
    budget = {"name": "p", "annotations": {"volcano.sh/jdb-min-available": "0"}}
    refused = [
        ("Job", vcjob(task(spec=pod_spec(restartPolicy="Often"))), "spec.restartPolicy"),
        ("Job", vcjob(priorityClassName=""), "priorityClassName in body should match"),
        ("PodGroup", {"metadata": {"name": "g"}, "spec": {"queue": "none"}}, "unable to find"),
        ("Pod", {"metadata": budget, "spec": pod_spec(schedulerName="volcano")}, "positive"),
        ("Queue", {"metadata": {"name": "q"}, "spec": {"parent": "none"}}, "none is not found"),
    ]
    for kind, obj, fault in refused:
        with pytest.raises(KubeError, match=fault):
            await space.create(kind, obj)
    with pytest.raises(KubeError, match="default can't be deleted"):
        await space.client.delete(space.path("Queue", "default"))


async def test_a_service_accounts_token_works_within_rbac(sandbox, space, tmp_path):
    token = await space.client.create(space.path("ServiceAccount", "default/token"), {"spec": {}})
    config = yaml.safe_load(sandbox.kubeconfig("a").read_text())
    config["users"][0]["user"] = {"token": token["status"]["token"]}
    (tmp_path / "config").write_text(json.dumps(config))
    async with await KubeClient.open(tmp_path / "config") as client:
        assert "major" in await client.get("/version")
        with pytest.raises(KubeError, match=f"{space.name}:default") as refusal:
            await client.get(space.path("Pod"))
    assert refusal.value.status == 403


@pytest.mark.long
async def test_jobs_go_on_across_a_kill_of_the_api_server_and_the_stand_in(sandbox, space):
    async def uids():
        return [pod["metadata"]["uid"] for pod in await space.list("Pod")]

    await space.create("Job", vcjob(policies=[{"event": "PodEvicted", "action": "RestartJob"}]))
    await space.reaches("Running", running=2)
    before = await uids()
    sandbox.kill("member/a")
    assert sandbox.pid("member/a") is None
    # In a thread, so that our client notices meanwhile that its connections are dead.
    await asyncio.to_thread(sandbox.start, "member/a")
    await space.end_pod("j-worker-0")
    await space.reaches("Running", succeeded=1)
    sandbox.kill("standin")
    await space.end_pod("j-worker-1")
    sandbox.start("standin")
    await space.reaches("Completed")
    assert await uids() == before


def test_a_live_sandbox_is_refused_and_left_running(sandbox):
    with pytest.raises(ConflictError, match="already running"), Sandbox(sandbox.folder) as second:
        second.up(FLEET)
    assert all(map(sandbox.pid, sandbox.parts()))


def test_an_unknown_part_is_refused_with_the_known_ones(sandbox):
    with pytest.raises(NotFoundError, match="member/a, member/b"):
        sandbox.kill("member/c")


@pytest.mark.long
async def test_without_volcano_only_the_kubelet_acts(tmp_path):
    with local_members(tmp_path, ONE, volcano=False) as members:
        async with await KubeClient.open(members["a"]) as client:
            space = Namespace(client, "default")
            await space.create("Job", vcjob(queue="unchecked"))
            metadata = {"name": "p", "annotations": {RUN_SECONDS: "0.5"}}
            await space.create("Pod", {"metadata": metadata, "spec": pod_spec(nodeName="a-0")})

            async def succeeded():
                return (await space.get("Pod", "p"))["status"]["phase"] == "Succeeded"

            await eventually(succeeded)
            assert "status" not in await space.get("Job", "j")
    assert not any(map(Sandbox(tmp_path).pid, Sandbox(tmp_path).parts()))


@pytest.mark.variant
def test_a_failed_start_quotes_the_log_and_leaves_no_process(tmp_path):
    crds = tmp_path / "crds"
    crds.mkdir()
    (crds / "job.json").write_text(json.dumps(volcano_crds()[0]))
    failure = pytest.raises(HyperfedError, match=r"(?s)standin stopped.*needs the CRDs podgroups")
    with failure, local_members(tmp_path / "sandbox", ONE, crds=crds):
        pass
    sandbox = Sandbox(tmp_path / "sandbox")
    assert "member/a" in sandbox.parts()
    assert not any(map(sandbox.pid, sandbox.parts()))


def test_a_folder_without_crds_is_refused(tmp_path):
    with pytest.raises(InvalidError, match="not a folder with CRDs"):
        Sandbox(tmp_path / "sandbox").up(ONE, crds=tmp_path)
