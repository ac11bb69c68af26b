"""Tests what members are told: intents, manifests, patches and dependencies."""

import jsonpatch
import pytest

from hyperfed import marks, registry
from hyperfed.pods import HOSTNAME, PREFERRED
from hyperfed_hub.assignments.manifests import Intent, child_patch, dependency_manifest
from tests.hub import builders as b
from tests.hub.world import World

USES = {
    "imagePullSecrets": [{"name": "pull"}],
    "volumes": [{"name": "v", "configMap": {"name": "c"}}],
}
DEPENDENCIES = (
    b.manifest(registry.SECRET, "pull", stringData={"key": "hunter2"}),
    b.manifest(registry.CONFIG_MAP, "c", data={"key": "value"}),
)


def sent_to(world, cluster):
    refs = [ref for order in world.orders(cluster) for ref in order.references]
    return {ref.name for ref in world.state.catalog.travelling(refs)}


def test_intents_in_order_and_no_secret_for_a_dry_run():
    workload = b.hyperjob(b.group(b.task(pod=USES), replicas=2), name="job")
    world, seen = World(*DEPENDENCIES, a=1), []
    world.put(workload)
    for step in range(4):
        if step == 3:
            world.remove("job")
        world.decide()
        seen.append(({order.intent for order in world.orders("a")}, sent_to(world, "a")))
        world.exchange("a")
    assert seen == [
        ({Intent.CHECK}, set()),
        ({Intent.CREATE}, {"pull", "c"}),
        ({Intent.KEEP}, {"pull", "c"}),
        ({Intent.REMOVE}, set()),
    ]


def test_case_shared_dependencies_stay_while_used():
    world = World(*DEPENDENCIES, b.job("p", pod=USES), b.job("q", pod=USES), a=2, b=3)
    world.delete("p")
    assert (sent_to(world, "a"), sent_to(world, "b")) == ({"pull", "c"}, set())
    world.configure("a", draining=True)
    assert (sent_to(world, "a"), sent_to(world, "b")) == (set(), {"pull", "c"})
    shown = repr((world.status("q"), world.events("q"), world.manifests("q")))
    assert "hunter2" not in shown
    assert "aHVudGVyMg" not in shown


def test_a_service_account_brings_its_pull_secret():
    account = b.manifest(registry.SERVICE_ACCOUNT, "robot", imagePullSecrets=[{"name": "pull"}])
    world = World(*DEPENDENCIES, account, b.job(pod={"serviceAccountName": "robot"}), a=1)
    assert sent_to(world, "a") == {"robot", "pull"}


def test_a_child_carries_upstreams_labels_its_attempt_and_its_nodes():
    world = World(b.gang(children=1, pods=2), a=3)
    manifest = world.manifests()["a"]
    labels, notes = manifest["metadata"]["labels"], manifest["metadata"]["annotations"]
    assert (labels["volcano.sh/hyperjob-name"], labels["volcano.sh/replicatedjob-name"]) == (
        "job",
        "g",
    )
    assert [notes[key] for key in (marks.WORKLOAD_UID, marks.CHILD, marks.ATTEMPT)] == [
        world.uids["job"],
        "job-g-0",
        "1",
    ]
    [term] = manifest["spec"]["tasks"][0]["template"]["spec"]["affinity"]["nodeAffinity"][PREFERRED]
    assert term["preference"]["matchExpressions"] == [
        {"key": HOSTNAME, "operator": "In", "values": ["a-0", "a-1"]}
    ]


def test_one_patch_brings_any_earlier_revision_up_to_date():
    world = World(b.job(pods=2), a=4)
    first = world.manifests()["a"]
    world.apply(b.job(pods=4))
    world.apply(b.job(pods=3, priorityClassName="high"))
    patched = jsonpatch.apply_patch(first, child_patch(world.placement().children["job"]))
    spec, [task] = patched["spec"], patched["spec"]["tasks"]
    assert (spec["minAvailable"], task["replicas"], task["minAvailable"]) == (3, 3, 3)
    assert (spec["priorityClassName"], patched["metadata"]["annotations"][marks.REVISION]) == (
        "high",
        "2",
    )
    assert task["template"] == first["spec"]["tasks"][0]["template"]


def test_a_priority_class_is_no_default_in_the_member_and_its_hash_follows_its_content():
    one, two = (
        dependency_manifest(b.priority_class("p", n, globalDefault=True), "a") for n in (1, 2)
    )
    assert "globalDefault" not in one
    assert one["metadata"]["annotations"][marks.HASH] != two["metadata"]["annotations"][marks.HASH]


@pytest.mark.parametrize("earlier", [{}, {"priorityClassName": "high"}])
def test_a_patch_leaves_a_job_without_a_priority_class_no_empty_one(earlier):
    world = World(b.priority_class("high", 9), b.job(pods=2, **earlier), a=4)
    first = world.manifests()["a"]
    world.apply(b.job(pods=4))
    patched = jsonpatch.apply_patch(first, child_patch(world.placement().children["job"]))
    assert (patched["spec"]["minAvailable"], "priorityClassName" in patched["spec"]) == (4, False)


def test_a_patch_keeps_the_priority_class_that_the_members_admission_chose():
    world = World(b.job(pods=2), a=4)
    first = world.manifests()["a"]
    stored = first | {"spec": first["spec"] | {"priorityClassName": "theirs"}}
    world.apply(b.job(pods=4))
    patched = jsonpatch.apply_patch(stored, child_patch(world.placement().children["job"]))
    assert (patched["spec"]["minAvailable"], patched["spec"]["priorityClassName"]) == (4, "theirs")


def test_a_queue_travels_without_what_is_meant_for_the_whole_fleet():
    gpus = {b.GPU: 16}
    fleet_wide = {"capability": gpus, "deserved": gpus, "guarantee": {"resource": gpus}}
    team = b.manifest(registry.QUEUE, "team", spec=fleet_wide | {"parent": "top", "weight": 2})
    team["metadata"]["annotations"] = {"volcano.sh/hierarchy": "top/team", "note": "kept"}
    world = World(b.queue("top"), team, b.job(queue="team"), a=1)
    assert sent_to(world, "a") == {"team"}
    copy = dependency_manifest(team, "a")
    assert copy["spec"] == {"weight": 2}
    assert copy["metadata"]["annotations"].keys() == {
        "note",
        marks.CLUSTER,
        marks.OBJECT,
        marks.HASH,
    }
