"""Tests orders carried out on a real API server."""

import base64
import logging

import orjson
import pytest

from hyperfed import marks
from hyperfed.kube import KubeError
from hyperfed_agent.core.cluster.apply import provide
from hyperfed_agent.core.model import Ref
from hyperfed_agent.core.requests import Reply
from hyperfed_agent.core.resources import CLAIM, POD
from hyperfed_agent.paths import path_of
from tests.agent.objects import (
    CHECK,
    CLUSTER,
    CREATE,
    GPU,
    KEEP,
    REMOVE,
    Work,
    dependency,
    pod_spec,
)
from tests.support import eventually

BRIEF = {"sandbox.hyperfed.io/run-seconds": "0.2"}
LONG = {"sandbox.hyperfed.io/run-seconds": "3600"}


async def find(kube, ref):
    try:
        return await kube.get(path_of(ref))
    except KubeError as error:
        if error.status != 404:
            raise
        return None


async def until_gone(kube, ref):
    async def gone():
        return await find(kube, ref) is None

    await eventually(gone)


pytestmark = pytest.mark.usefixtures("documented_rights")


@pytest.fixture
async def make(kube, namespace):
    """Makes Work in this test's namespace, and frees its GPUs afterwards."""
    yield lambda *args, **fields: Work(
        *args, **{"namespace": namespace, "pod_notes": LONG} | fields
    )
    await kube.delete(path_of(Work().ref.at(namespace)))


async def test_a_job_runs_once_whatever_is_restarted_or_deleted(rig, kube, make):
    work = make("once", pod_notes=BRIEF)
    stream = await rig.start(work.order(CHECK))
    await stream.until(work, "ACCEPTED")
    assert await find(kube, work.ref) is None
    stream.orders(work.order(CREATE))
    await stream.until(work, "PRESENT", "Completed")
    await eventually(lambda: stream.counts(work) == {"succeeded": 2})
    await rig.stop()
    await kube.delete(path_of(work.ref))
    stream = await rig.start(work.order(CREATE))
    await stream.until(work, "DELETED", "Completed")
    assert stream.counts(work)["succeeded"] == 2
    assert await find(kube, work.ref) is None


@pytest.mark.variant
async def test_deletions_by_others(rig, kube, make):
    watched, unwatched = make("watched"), make("unwatched")
    stream = await rig.start(watched.order(CREATE), unwatched.order(CREATE))
    for work in (watched, unwatched):
        await stream.until(work, "PRESENT", "Running")
    await kube.delete(path_of(watched.ref), propagation="Foreground")
    await stream.until(watched, "DELETED", "Running")
    await rig.stop()
    await kube.delete(path_of(unwatched.ref))
    stream = await rig.start(watched.order(KEEP), unwatched.order(KEEP))
    await stream.until(watched, "DELETED")
    await stream.until(unwatched, "VANISHED")


async def test_an_edit_then_a_tombstone_then_the_next_attempt(rig, kube, make):
    first, second = make("again"), make("again", 2)
    stream = await rig.start(first.order(CREATE))
    await stream.until(first, "PRESENT", "Running")
    stream.orders(first.edit(1, value="many"))
    await eventually(lambda: stream.child(first).reason == "PatchRefused")
    stream.orders(first.edit(2))
    await eventually(lambda: stream.counts(first) == {"running": 3, "bound": 3})
    assert (stream.child(first).revision, stream.child(first).reason) == (2, "")

    pod = path_of(POD.at(first.ref.namespace, "again-worker-1"))
    await kube.patch(pod, {"metadata": {"finalizers": ["example.com/hold"]}})
    orders = (first.order(REMOVE, member_uid=stream.child(first).member_uid), second.order(CREATE))
    stream.orders(*orders)
    await stream.until(first, "DELETED")
    await rig.stop()
    stream = await rig.start(*orders)
    node = (await kube.get(pod))["spec"]["nodeName"]
    message = f"waiting for pod again-worker-1 on node {node} to go"
    await eventually(lambda: stream.child(first).message == message)
    await stream.until(second, "DELAYED")
    await kube.patch(pod, {"metadata": {"finalizers": None}})
    await stream.until(first, "GONE")
    await stream.until(second, "PRESENT", "Running")


async def test_refusals_in_the_members_words(rig, kube, make):
    homeless, invalid = make("homeless", namespace="absent"), make("invalid", maxRetry="many")
    clashing = make("clashing")
    theirs = await kube.create(path_of(clashing.ref.at(clashing.ref.namespace)), clashing.foreign())
    stream = await rig.start(homeless.order(CREATE), invalid.order(CREATE), clashing.order(CREATE))
    assert '"absent" not found' in (await stream.until(homeless, "REJECTED")).message
    assert "maxRetry" in (await stream.until(invalid, "REJECTED")).message
    await stream.until(clashing, "NAME_TAKEN")
    stream.orders(clashing.order(REMOVE, member_uid="of-an-earlier-object"))
    await stream.until(clashing, "GONE")
    assert (await find(kube, clashing.ref))["metadata"]["uid"] == theirs["metadata"]["uid"]
    stream.orders(clashing.order(CHECK))
    await stream.until(clashing, "NAME_TAKEN")
    await kube.delete(path_of(clashing.ref))
    await stream.until(clashing, "ACCEPTED")


@pytest.mark.variant
async def test_a_gang_that_does_not_fit_says_why(rig, make):
    work = make("huge", gpus=9)
    stream = await rig.start(work.order(CREATE))
    await eventually(lambda: GPU in stream.child(work).message)
    assert stream.child(work).phase == "Pending"


async def test_other_tenants_pods_and_claims_are_reported(rig, kube, namespace):
    stream = await rig.start()
    await eventually(lambda: find(kube, Ref("v1", "ServiceAccount", namespace, "default")))
    spec = pod_spec(0) | {"nodeName": "east-3"}
    spec["containers"][0]["resources"] = {"limits": {"hugepages-2Mi": "2Mi", "cpu": "1500m"}}
    pod = {"metadata": {"name": "tenant", "annotations": LONG}, "spec": spec}
    await kube.create(path_of(POD.at(namespace)), pod)
    await eventually(lambda: stream.usage["east-3"].get("hugepages-2Mi") == 2**21 * 1000)
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    await kube.create(path_of(CLAIM.at(namespace)), {"metadata": {"name": "data"}, "spec": claim})
    await eventually(lambda: CLAIM.at(namespace, "data") in stream.fixtures)
    await kube.delete(path_of(POD.at(namespace, "tenant")), grace_seconds=0)
    await eventually(lambda: "cpu" not in stream.usage["east-3"])


async def test_a_resync_that_is_cut_off_deletes_nothing(rig, kube, make, namespace):
    spare = dependency("ConfigMap", "spare", namespace)
    work, later = make("kept"), make("later")
    stream = await rig.start(work.order(CREATE))
    stream.orders(dependencies=[spare])
    await stream.until(work, "PRESENT")
    uid = (await eventually(lambda: find(kube, Ref.of(spare.object))))["metadata"]["uid"]
    stream.end()
    stream = await rig.next_stream()
    stream.orders(work.order(REMOVE), full=True, more=True)
    stream.end()
    stream = await rig.next_stream()
    stream.orders(later.order(CHECK), dependencies=[spare], full=True)
    await stream.until(later, "ACCEPTED")
    assert stream.presence(work) == "PRESENT"
    assert await find(kube, work.ref)
    assert (await find(kube, Ref.of(spare.object)))["metadata"]["uid"] == uid


@pytest.mark.parametrize("verb", ["create", "replace"])
async def test_a_strangers_object_that_comes_between_the_read_and_the_write_is_left_alone(
    kube, namespace, verb
):
    old, new = (dependency("ConfigMap", "x", namespace, v, data={"ours": v}) for v in "12")
    ref = Ref.of(new.object)
    path, collection = path_of(ref), path_of(ref.at(namespace))
    read = Reply(404, {"name": ref.name})
    if verb == "replace":
        read = Reply(200, await kube.create(collection, orjson.loads(old.manifest)))
        await kube.delete(path)
    action = provide(ref, orjson.loads(new.manifest), CLUSTER)
    next(action)
    write = action.send(read)
    theirs = await kube.create(collection, {"metadata": {"name": "x"}, "data": {"theirs": "1"}})
    assert write.verb == verb
    with pytest.raises(KubeError) as refusal:
        await getattr(kube, verb)(path if verb == "replace" else collection, write.body)
    assert refusal.value.status == 409
    assert await kube.get(path) == theirs


async def test_dependencies_arrive_change_and_leave(rig, kube, caplog):
    caplog.set_level(logging.DEBUG, "hyperfed_agent")

    def needs(version):
        digest, key = str(version), f"key{version}"
        account = {"secrets": [{"name": key}], "imagePullSecrets": [{"name": "ours"}]}
        return [
            dependency("ConfigMap", "plain", "made", digest, data={key: "x"}),
            dependency("Secret", "token", "made", digest, stringData={key: "hunter2"}),
            dependency("ConfigMap", "fixed", "made", digest, data={key: "x"}, immutable=True),
            dependency("ServiceAccount", "runner", "made", digest, **account),
            dependency("PriorityClass", "urgent", digest=digest, value=version),
            dependency("Queue", "team", digest=digest, spec={"weight": version}),
            dependency("Namespace", "made", digest=digest),
        ]

    async def updated(ref):
        obj = await find(kube, ref)
        return obj and obj["metadata"]["annotations"][marks.HASH] == "2" and obj

    refs = [Ref.of(need.object) for need in needs(1)]
    work = Work("needy", namespace="made", needs=needs(1), queue="team")
    stream = await rig.start()
    stream.orders(work.order(CHECK), dependencies=needs(1))
    await stream.until(work, "ACCEPTED")
    added = [
        {"op": "add", "path": "/secrets/-", "value": {"name": "theirs"}},
        {"op": "add", "path": "/imagePullSecrets/-", "value": {"name": "theirs"}},
        {"op": "add", "path": "/metadata/labels/theirs", "value": "too"},
    ]
    # Under another name than the agent's, as a controller would.
    await kube._call(
        "PATCH", path_of(refs[3]), {"fieldManager": "other"}, added, "application/json-patch+json"
    )

    stream.orders(dependencies=needs(2))
    plain, token, fixed, runner, urgent, team, _ = [
        await eventually(lambda ref=ref: updated(ref)) for ref in refs
    ]
    assert [list(obj["data"]) for obj in (plain, token, fixed)] == [["key2"]] * 3
    assert [secret["name"] for secret in runner["secrets"]] == ["key2", "theirs"]
    assert [secret["name"] for secret in runner["imagePullSecrets"]] == ["ours", "theirs"]
    assert runner["metadata"]["labels"]["theirs"] == "too"
    assert (urgent["value"], team["spec"]["weight"]) == (2, 2)

    await kube.delete(path_of(refs[0]))
    await eventually(lambda: updated(refs[0]))
    stream.orders(full=True)
    for ref in refs[:-1]:
        await until_gone(kube, ref)
    assert "deletionTimestamp" not in (await find(kube, refs[-1]))["metadata"]
    stored = b"".join(path.read_bytes() for path in rig.settings.state_dir.iterdir())
    told = orjson.dumps([caplog.text, str(stream.parts)])
    assert not any(form in stored + told for form in (b"hunter2", base64.b64encode(b"hunter2")))
