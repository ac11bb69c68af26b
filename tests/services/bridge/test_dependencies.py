"""Tests what follows a bridged job to the hub, with both sides in memory."""

from collections import defaultdict
from types import SimpleNamespace

import pytest

from hyperfed import registry
from hyperfed.errors import InvalidError, UnavailableError
from hyperfed.kube import KubeError
from hyperfed.manifests import check
from hyperfed_hub.policy.unaccepted import Unaccepted
from hyperfed_services.api.ownership import bridged
from hyperfed_services.bridge.admission import ObjectState
from hyperfed_services.bridge.control import Control, path_to
from hyperfed_services.bridge.dependencies import Dependencies, NamesakeError, needs_of
from hyperfed_services.bridge.refusal_tracker import RefusalTracker
from hyperfed_services.bridge.refusals import RefusalRecords
from hyperfed_services.bridge.scope import Scope
from hyperfed_services.runtime.clock import SYSTEM_CLOCK
from hyperfed_services.store import format as fmt
from hyperfed_services.store.format import Stored
from tests.e2e.builders import hyperjob, job_spec, manifest, propagation


def stored(obj):
    return Stored(bridged(check(obj)[0], "u", "one"), 0)


class Sides:
    """The control cluster's client, and the hub's listers and writers."""

    def __init__(self, *served):
        self.served, self.objects, self.placements, self.due = {}, defaultdict(dict), {}, []
        self.records = defaultdict(dict)
        self.listers, self.refusals = self, self.records[fmt.REFUSALS]
        self.refusal_records = RefusalRecords(self, SYSTEM_CLOCK)
        for obj in served:
            kind, metadata = registry.kind_of(obj), obj["metadata"]
            name = "default" * kind.namespaced, metadata["name"]
            obj["metadata"] = metadata | {"uid": name[1]}
            self.served[path_to(kind.api_version, kind.plural, name)] = obj
        control = SimpleNamespace(client=self, origin="one", scope=Scope((), (), ("default",)))
        flows = SimpleNamespace(flow_of=lambda uid: None)
        self.dependencies = Dependencies(
            self, self.refusal_records, self, control, flows, self.due.append
        )

    async def get(self, path):
        if path not in self.served:
            raise KubeError.of({"code": 404, "details": {"name": path}})
        if isinstance(self.served[path], KubeError):
            raise self.served[path]
        return self.served[path]

    async def commit(self, txn):
        for key, value in txn.writes.items():
            section, _, path = key.removeprefix(fmt.PREFIX).partition("/")
            self.records[section].pop(path, None)
            self.records[section] |= {path: fmt.decode(value)} if value else {}

    @property
    def awaited(self):
        return [str(Unaccepted(**record)) for record in self.records[fmt.REFUSALS].values()]

    async def take(self, obj):
        new = Stored(obj, 0)
        self.objects[new.kind][new.name] = new
        self.dependencies.note((new.kind, new.name))

    async def delete(self, kind, name, uid, force):
        del self.objects[kind][name]
        self.dependencies.note((kind, name))

    async def held(self):
        while self.due:
            await self.dependencies.settle(self.due.pop())
        return {s.name[1]: s.object for table in self.objects.values() for s in table.values()}


async def test_a_class_and_an_account_with_its_pull_secret_come_and_go_with_their_job():
    links = {"imagePullSecrets": [{"name": "registry"}], "secrets": [{"name": "token"}]}
    sides = Sides(
        manifest("scheduling.k8s.io/v1", "PriorityClass", "urgent", value=9, globalDefault=True),
        manifest("v1", "ServiceAccount", "trainer", **links),
        manifest("v1", "Secret", "registry"),
        manifest("v1", "Secret", "token"),
    )
    job = stored(
        hyperjob("j", pod={"priorityClassName": "urgent", "serviceAccountName": "trainer"})
    )
    assert await sides.dependencies.bring((job.kind, job.name), needs_of(job)) == []
    assert sides.objects[registry.SECRET], "it must be there before the job is"
    await sides.take(job.object)
    held = await sides.held()
    assert held.keys() == {"j", "urgent", "trainer", "registry"}
    assert (held["urgent"]["value"], held["urgent"].get("globalDefault", False)) == (9, False)
    assert "secrets" not in held["trainer"]
    await sides.delete(job.kind, job.name, job.uid, True)
    assert await sides.held() == {}


@pytest.mark.parametrize(("name", "follows"), [("urgent", True), ("system-node-critical", False)])
def test_a_templates_class_follows_unless_every_cluster_has_it(name, follows):
    spec = job_spec(pod={"serviceAccountName": "default"}) | {"priorityClassName": name}
    template = stored(manifest("flow.volcano.sh/v1alpha1", "JobTemplate", "a", spec=spec))
    assert list(needs_of(template)) == [(registry.PRIORITY_CLASS, ("", name))] * follows


async def test_a_job_waits_while_what_it_names_is_refused():
    secret = manifest("v1", "Secret", "key", data={"key": "no base64"})
    sides, key = Sides(secret), (registry.SECRET, ("default", "key"))
    secret["metadata"]["namespace"] = "default"
    await sides.dependencies.bring((registry.HYPERJOB, ("default", "j")), {key})
    assert sides.awaited[0].startswith("waits for Secret key, which is refused: data")
    secret["data"] = {"key": "b3Blbg=="}
    await sides.dependencies.settle(key)
    assert sides.awaited == []


async def test_a_job_waits_for_a_policy_that_the_watch_has_yet_to_bring():
    kind, policy = registry.PROPAGATION_POLICY, propagation(hyperjob("j"), ["east"])
    sides, states, key = Sides(policy), {}, (kind, ("default", "j"))
    policy["metadata"] |= {"namespace": "default", "generation": 1}
    collection = path_to(kind.api_version, kind.plural, ("default", ""))
    sides.served[collection] = {"items": [policy]}
    control = Control(sides, Scope((kind,)), print, SYSTEM_CLOCK)
    refusal_tracker = RefusalTracker(
        sides, sides.refusal_records, control, states, sides.due.append, SYSTEM_CLOCK
    )

    await refusal_tracker.look_for_rules("default", True)
    assert sides.awaited == ["waits for PropagationPolicy j, which the hub hasn't accepted yet"]
    states[key] = ObjectState("j", judged=("j", 0))
    with pytest.raises(UnavailableError):
        await refusal_tracker.settle(key)
    assert sides.awaited, "an earlier version's acceptance doesn't count"
    del sides.served[f"{collection}/j"]
    await refusal_tracker.settle(key)
    assert sides.awaited == []

    sides.served[collection] = KubeError.of({"code": 403})
    refusal_tracker.new_turn()
    await refusal_tracker.look_for_rules("default", False)
    with pytest.raises(InvalidError, match="the hub can't read those"):
        await refusal_tracker.look_for_rules("default", True)


async def test_the_hubs_own_object_stands_in_only_for_one_of_the_same_content():
    def settings(rate):
        return manifest("v1", "ConfigMap", "settings", data={"rate": rate})

    key, own = (registry.CONFIG_MAP, ("default", "settings")), check(settings("1"))[0]
    own["metadata"]["uid"], user = "own", (registry.HYPERJOB, ("default", "j"))
    same, other = Sides(settings("1")), Sides(settings("2"))
    for sides in (same, other):
        await sides.take(own)
    assert "is used" in (await same.dependencies.bring(user, {key}))[0]
    with pytest.raises(NamesakeError, match="ConfigMap settings with other content"):
        await other.dependencies.bring(user, {key})
    assert (await other.held())["settings"] == own


def volume_claim(**spec):
    storage = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    return manifest("v1", "PersistentVolumeClaim", "data", spec=storage | spec)


async def test_a_volume_claim_stays_until_it_is_deleted_in_the_control_cluster():
    sides, key = Sides(volume_claim()), (registry.VOLUME_CLAIM, ("default", "data"))
    user = registry.HYPERJOB, ("default", "job")
    await sides.dependencies.bring(user, {key})
    await sides.dependencies.bring(user, set())
    await sides.dependencies.settle(key)
    assert key[1] in sides.objects[key[0]]
    [path] = sides.served
    sides.served[path] = KubeError(403, "Forbidden", "no rights")
    await sides.dependencies.settle(key)
    assert key[1] in sides.objects[key[0]]
    sides.served.clear()
    await sides.dependencies.settle(key)
    assert not sides.objects[key[0]]


async def test_a_claim_that_is_bound_in_the_control_cluster_stays_there():
    sides, key = Sides(volume_claim(volumeName="v")), (registry.VOLUME_CLAIM, ("default", "data"))
    [note] = await sides.dependencies.bring((registry.HYPERJOB, ("default", "job")), {key})
    assert ("stays here" in note, sides.objects[key[0]]) == (True, {})
