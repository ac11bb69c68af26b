"""Tests kinds other than Volcano's Job, on a real API server."""

import asyncio
import threading

import pytest

from hyperfed.queries.process import Runner
from hyperfed_agent.core.model import Ref
from hyperfed_agent.core.resources import POD, POD_GROUP
from hyperfed_agent.paths import path_of
from hyperfed_agent.watch import kind_watches
from hyperfed_agent.watch.gangs import GangChoice
from tests.agent.core.test_defined_kinds import trainer
from tests.agent.objects import (
    BATCH_JOB,
    CHECK,
    CREATE,
    REMOVE,
    TFJOB,
    TRAINER,
    KindWork,
    Work,
    batch_job,
    pod_spec,
    tfjob,
)
from tests.agent.test_member import find, until_gone
from tests.support import eventually

CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
as_documented = pytest.mark.usefixtures("documented_rights")


@pytest.fixture(autouse=True)
async def _free_gpus(kube, namespace):
    yield
    for kind in (TFJOB, BATCH_JOB, Work().ref):
        await kube.delete(path_of(kind.at(namespace)))


@pytest.fixture
async def install(kube, monkeypatch):
    """Installs CRDs for the length of a test."""
    monkeypatch.setattr(kind_watches, "REFRESH_SECONDS", 0.1)
    names = []

    async def install(kind, plural):
        group, version = kind.api_version.split("/")
        schema = {
            "openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        }
        spec = {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind.kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        }
        names.append(f"{plural}.{group}")
        await kube.create(CRDS, {"metadata": {"name": names[-1]}, "spec": spec})

    yield install
    await asyncio.gather(*(kube.delete(f"{CRDS}/{name}") for name in names))


async def pods(kube, namespace):
    listed = (await kube.get(path_of(POD.at(namespace))))["items"]
    return {pod["metadata"]["name"]: pod["status"]["phase"] for pod in listed}


@as_documented
async def test_a_batch_job_runs_under_the_real_controller_and_leaves_nothing(rig, kube, namespace):
    work = batch_job(namespace=namespace, seconds=0.2)
    stream = await rig.start(work.order(CHECK))
    await stream.until(work, "ACCEPTED")
    assert await find(kube, work.ref) is None
    stream.orders(work.order(CREATE))
    await stream.until(work, "PRESENT", "Completed")
    await eventually(lambda: stream.counts(work) == {"succeeded": 2})
    stream.orders(work.order(REMOVE))
    await stream.until(work, "GONE", "Completed")
    assert await find(kube, work.ref) is None
    assert await pods(kube, namespace) == {}


@pytest.mark.long
@as_documented
async def test_a_tfjob_that_succeeds_gives_up_its_server_and_its_group(rig, kube, namespace):
    work = tfjob(namespace=namespace, seconds=1)
    stream = await rig.start(work.order(CREATE))
    await stream.until(work, "PRESENT")
    assert (await find(kube, work.group))["spec"]["minMember"] == 2
    await stream.until(work, "PRESENT", "Completed")
    await until_gone(kube, work.group)
    await eventually(lambda: not stream.child(work).usage)
    await until_gone(kube, POD.at(namespace, "j-ps-0"))
    assert await pods(kube, namespace) == {"j-worker-0": "Succeeded"}


@as_documented
async def test_an_agent_with_no_journal_finds_a_job_and_its_group(rig, kube, namespace):
    work = tfjob(namespace=namespace)
    stream = await rig.start(work.order(CREATE))
    await stream.until(work, "PRESENT", "Running")
    await rig.stop()
    for file in rig.settings.state_dir.glob("journal.db*"):
        file.unlink()
    rig.launch()
    stream = await rig.next_stream()
    assert stream.presence(work) == "PRESENT"
    assert {task.name: task.bound for task in stream.child(work).tasks} == {"worker": 1, "ps": 1}
    stream.orders(work.order(REMOVE), full=True)
    await stream.until(work, "GONE")
    assert await find(kube, work.group) is None
    assert await pods(kube, namespace) == {}


@as_documented
async def test_a_kind_beyond_the_agents_rights_is_refused_and_harms_no_other(rig, kube, namespace):
    barred = KindWork(Ref("apps/v1", "DaemonSet"), lambda _: {}, "barred", namespace=namespace)
    other = Work("other", namespace=namespace)
    stream = await rig.start(barred.order(CREATE), other.order(CREATE))
    refusal = await stream.until(barred, "REJECTED")
    assert refusal.reason == "Forbidden"
    assert "can't watch apps/v1 DaemonSet" in refusal.message
    await stream.until(other, "PRESENT")
    assert stream.member.trouble == ""
    stream.orders(barred.order(REMOVE))
    await stream.until(barred, "GONE")


@pytest.mark.long
async def test_a_kind_is_refused_until_its_crd_comes(rig, kube, namespace, install):
    kind = Ref("example.com/v1", "Cactus")
    early, late = (KindWork(kind, lambda _: {}, n, namespace=namespace) for n in ("early", "late"))
    stream = await rig.start(early.order(CREATE))
    assert (await stream.until(early, "REJECTED")).reason == "NotServed"
    stream.orders(early.order(REMOVE))
    await stream.until(early, "GONE")
    stream.orders(full=True)
    await eventually(lambda: stream.presence(early) is None)
    await install(kind, "cacti")
    await eventually(lambda: "example.com/v1/Cactus" in stream.member.kinds)
    stream.orders(late.order(CREATE))
    report = await stream.until(late, "PRESENT")
    assert (await kube.get(path_of(late.ref, "cacti")))["metadata"]["uid"] == report.member_uid


@pytest.mark.long
async def test_jq_that_takes_long_holds_up_no_other_job(rig, kube, namespace, install, monkeypatch):
    slow = trainer("slow", ".status | .state", ".metadata | .labels.role", namespace=namespace)
    other = Work("other", namespace=namespace)
    asked, free, ask = threading.Event(), threading.Event(), Runner.ask

    def held(*arguments):
        assert threading.current_thread() is not threading.main_thread()
        asked.set()
        assert free.wait(60)
        return ask(*arguments)

    monkeypatch.setattr(Runner, "ask", held)
    await install(TRAINER, "trainers")
    stream = await rig.start()
    await eventually(lambda: "example.com/v1/Trainer" in stream.member.kinds)
    stream.orders(slow.order(CREATE))
    uid, path = (await stream.until(slow, "PRESENT")).member_uid, path_of(slow.ref, "trainers")
    owner = {"apiVersion": "example.com/v1", "kind": "Trainer", "name": "slow", "uid": uid}
    metadata = {"name": "p", "labels": {"role": "actor"}}
    metadata["ownerReferences"] = [owner | {"controller": True}]
    await kube.create(path_of(POD.at(namespace)), {"metadata": metadata, "spec": pod_spec()})
    await kube.patch(path, [{"op": "add", "path": "/status", "value": {"state": "Busy"}}], "json")
    await eventually(asked.is_set)
    stream.orders(other.order(CREATE))
    await stream.until(other, "PRESENT")
    free.set()
    await stream.until(slow, "PRESENT", "Running")
    await eventually(lambda: [t.name for t in stream.child(slow).tasks if t.bound] == ["actor"])
    stream.orders(slow.order(REMOVE))
    await stream.until(slow, "GONE")


async def test_the_gang_schedulers_are_those_with_a_crd_or_the_chosen_one(rig, kube):
    def gangs(stream):
        return [(each.api_version, each.scheduler_name) for each in stream.member.gang_schedulers]

    assert gangs(await rig.start()) == [(POD_GROUP.api_version, "volcano")]
    await rig.stop()
    assert gangs(await rig.start(gangs=GangChoice("volcano", "v2"))) == [
        (POD_GROUP.api_version, "v2")
    ]
