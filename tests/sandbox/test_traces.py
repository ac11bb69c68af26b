"""Replays recordings of a real Volcano against the stand-in, on Volcano's own CRDs."""

import asyncio
import copy
import itertools
import json

import pytest

from hyperfed.fleet import Fleet
from hyperfed.kube import Informer, KubeClient, KubeError
from hyperfed.pods import amounts
from hyperfed_sandbox.members import local_members
from hyperfed_sandbox.standin.node.kubelet import RUN_SECONDS
from hyperfed_sandbox.standin.servers.webhook import ADMISSION
from tests.sandbox.api import Namespace
from tests.sandbox.builders import GPU, node
from tests.support import REFERENCE, eventually, needs_reference, reference_files

pytestmark = needs_reference

TRACES = "upstream/volcano-traces/*.jsonl"
COUNTS = ("pending", "running", "succeeded", "failed", "terminating", "retryCount", "minAvailable")
SNAPSHOTS = {
    "pods": "Pod",
    "services": "Service",
    "configmaps": "ConfigMap",
    "secrets": "Secret",
    "networkpolicies": "NetworkPolicy",
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """Each scenario's failure, or None. They run side by side, as they were recorded."""
    spare = {"resources": {"cpu": "100", GPU: "100"}}
    fleet = Fleet.model_validate({"clusters": [{"name": "a", "nodes": [spare]}]})
    paths = sorted(REFERENCE.glob(TRACES))

    async def replay_all(kubeconfig):
        async with await KubeClient.open(kubeconfig) as client:
            replays = (Replay(client, path).run() for path in paths)
            return await asyncio.gather(*replays, return_exceptions=True)

    crds = REFERENCE / "upstream/crds/member"
    with local_members(tmp_path_factory.mktemp("traces"), fleet, crds=crds) as members:
        return dict(zip(paths, asyncio.run(replay_all(members["a"])), strict=True))


@pytest.mark.parametrize("path", reference_files(TRACES))
def test_the_stand_in_does_what_volcano_did(outcomes, path):
    if outcomes[path]:
        raise outcomes[path]


def gist(status):
    status = status or {}
    counts = {name: status.get(name, 0) for name in (*COUNTS, "taskStatusCount")}
    return {"phase": status.get("state", {}).get("phase"), **counts}


def phases(states):
    return [phase for phase, _ in itertools.groupby(state["phase"] for state in states) if phase]


def covers(ours, theirs):
    """Whether `ours` has all that `theirs` has, with lists in any order."""
    if isinstance(theirs, dict):
        return isinstance(ours, dict) and all(covers(ours.get(k), v) for k, v in theirs.items())
    if isinstance(theirs, list):
        return len(ours or ()) == len(theirs) and all(
            any(covers(a, b) for a in ours) for b in theirs
        )
    return ours == theirs


class Replay:
    def __init__(self, client, path):
        self.client = client
        self.scenario = path.stem.replace("_", "-")
        self.space = Namespace(client, self.scenario)
        self.first, *self.records = map(json.loads, path.read_text().splitlines())
        self.job = copy.deepcopy(self.first["job"])
        self.job["metadata"]["namespace"] = self.scenario
        self.label = self.job["spec"]["tasks"][0]["template"]["spec"].get("nodeSelector", {})
        self.ours, self.theirs = [], []
        self.cursor = 0
        self.group = None

    async def run(self):
        await self.space.open({ADMISSION: "off"} if "no-webhook" in self.scenario else {})
        added = {r["target"] for r in self.records if r["name"] == "add node"}
        for name in {r.get("node") for r in self.records} - added - {None}:
            await self.add_node(name, 4)
        self.as_recorded(self.job["spec"])
        # Queues are shared by all scenarios, and one of them makes its own late.
        if "queue" in self.job["spec"]:
            self.job["spec"]["queue"] = self.scenario
        informer = Informer(self.client, self.space.path("Job"), self.saw)
        watching = asyncio.create_task(informer.run())
        try:
            await informer.synced.wait()
            await self.submit()
            await self.follow()
        finally:
            watching.cancel()
        assert phases(self.ours) == phases(self.theirs)
        assert self.ours[-1:] == self.theirs[-1:]

    def as_recorded(self, spec):
        for task in spec["tasks"]:
            task["template"]["metadata"] = {"annotations": {RUN_SECONDS: "inf"}}
            # Without admission its pods are kube-scheduler's, and none ran during the recording.
            if "no-webhook" in self.scenario and "schedulerName" not in spec:
                task["template"]["spec"]["schedulerName"] = "absent"

    def saw(self, _, job):
        if job:
            self.ours.append(gist(job.get("status")))

    async def submit(self):
        if any(record["name"] == "request refused" for record in self.records):
            await self.refused(self.space.create("Job", self.job), "unable to find job queue")
            return
        spec = (await self.space.create("Job", self.job))["spec"]
        expected = copy.deepcopy(self.first["storedSpec"])
        self.as_recorded(expected)
        # Volcano respells quantities, as 1k for 1000, and the stand-in doesn't.
        for task in (*spec["tasks"], *expected["tasks"]):
            for container in task["template"]["spec"]["containers"]:
                container["resources"] = {k: amounts(v) for k, v in container["resources"].items()}
        assert spec == expected | {"queue": self.job["spec"].get("queue", expected["queue"])}

    async def follow(self):
        pod_phases = {}
        for record in self.records:
            kind, name = record["kind"], record["name"]
            if kind == "Job":
                self.theirs.append(gist(record["status"]))
            elif kind == "PodGroup":
                known = {} if record["event"] == "ADDED" else self.group or {}
                self.group = None if record["event"] == "DELETED" else known | record
            elif kind == "Pod":
                # Not every exit was recorded as an action, so the pods' own events are followed.
                before, pod_phases[name] = pod_phases.get(name), record["status"]["phase"]
                if before == "Running" and pod_phases[name] in ("Succeeded", "Failed"):
                    await self.catch_up(group=False)
                    await self.space.end_pod(name, int(pod_phases[name] == "Failed"))
            elif kind != "Event" and name not in ("pod exits", "request refused", "not reached"):
                await self.catch_up(group=name != "delete pod")
                await self.step(record)

    async def catch_up(self, group):
        """Wait until our job has been where the recorded one was at this point."""

        def reached():
            assert self.theirs[-1] in self.ours[self.cursor :]
            return True

        if self.theirs:
            await eventually(reached)
            self.cursor = self.ours.index(self.theirs[-1], self.cursor)
        if group and self.group:
            await eventually(self.same_group)

    async def same_group(self):
        groups = await self.space.list("PodGroup")
        assert len(groups) == 1
        ours, theirs = groups[0].get("status", {}), self.group["status"]
        for field in ("phase", "running", "succeeded", "failed"):
            assert ours.get(field) == theirs.get(field)
        spec = self.group["spec"] | {"queue": self.job["spec"].get("queue", "default")}
        found = groups[0]["spec"]
        assert amounts(found.pop("minResources")) == amounts(spec.pop("minResources"))
        assert covers(found, spec), (found, spec)
        troubled = [
            any(c["type"] == "Unschedulable" for c in status.get("conditions", ()))
            for status in (ours, theirs)
        ]
        assert troubled[0] == troubled[1]
        return True

    async def step(self, record):
        space, target = self.space, record.get("target")
        match record["name"]:
            case _ if record["kind"] == "Snapshot":
                await self.same_object(record)
            case "inventory":
                await self.same_inventory(record)
            case "command":
                await space.command(record["action"])
            case "add node":
                await space.event("Unschedulable", "overused" if "gpus" in record else GPU)
                await self.add_node(target, record.get("gpus", 4))
            case "cordon" | "uncordon":
                patch = {"spec": {"unschedulable": record["name"] == "cordon"}}
                await self.client.patch(space.path("Node", target), patch)
            case "create queue":
                await space.open_queue(self.scenario)
            case "delete pod":
                await self.client.delete(space.path("Pod", target))
            case "delete job":
                await self.client.delete(space.path("Job", "j"))
            case "update refused":
                await self.refuse_update(record["what"])
            case other:
                raise AssertionError(f"the trace has a step that this test doesn't know: {other}")

    async def add_node(self, name, gpus):
        await self.space.create("Node", node(name, gpus, labels=self.label))

    async def refuse_update(self, what):
        tasks = self.job["spec"]["tasks"]
        if what == "image":
            tasks = (await self.space.get("Job", "j"))["spec"]["tasks"]
            tasks[0]["template"]["spec"]["containers"][0]["image"] = "another"
        update = self.client.patch(self.space.path("Job", "j"), {"spec": {"tasks": tasks}})
        await self.refused(update, "job updates may not change fields")

    async def refused(self, request, text):
        with pytest.raises(KubeError, match=text) as refusal:
            await request
        assert refusal.value.status == 400

    async def same_inventory(self, record):
        for resource in ("pods", "services", "configmaps", "secrets"):
            await self.space.holds(SNAPSHOTS[resource], record[resource])

        async def groups_match():
            return len(await self.space.list("PodGroup")) == record["podgroups"]

        await eventually(groups_match)

    async def same_object(self, record):
        ours = await self.space.get(SNAPSHOTS[record["resource"]], record["name"])
        theirs = record["object"]
        uid = (await self.space.get("Job", "j"))["metadata"]["uid"]
        recorded_uid = theirs["metadata"]["ownerReferences"][0]["uid"]
        theirs = json.loads(json.dumps(theirs).replace(recorded_uid, uid))
        for field in ("labels", "annotations", "ownerReferences"):
            assert covers(ours["metadata"].get(field), theirs["metadata"].get(field)), field
        if record["resource"] == "secrets":
            assert sorted(ours["data"]) == theirs["data"]
        elif record["resource"] == "pods":
            for field in ("hostname", "subdomain", "schedulerName"):
                assert ours["spec"][field] == theirs["spec"][field]
            assert covers(*(pod["spec"]["containers"][0]["env"] for pod in (ours, theirs)))
        else:
            assert (ours.get("spec"), ours.get("data")) == (theirs.get("spec"), theirs.get("data"))
