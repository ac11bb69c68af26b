"""Tests apply, patch and delete, against a real hub."""

import base64
import copy
from concurrent.futures import ThreadPoolExecutor

import orjson
import pytest

from hyperfed import ConflictError, InvalidError, NotFoundError, registry
from hyperfed.v1 import api_pb2 as pb
from tests.sdk.manifests.builders import group, hyperjob, manifest, vcjob, with_metadata
from tests.services.objects import config_map, job, names, secret
from tests.support import until


def effects(client, *objects, **options):
    return [result.effect for result in client.apply_detailed(*objects, **options)]


def test_applying_again_writes_nothing(hub, client):
    assert effects(client, config_map(), job()) == ["created", "created"]
    revision = hub.revision
    assert effects(client, config_map(), job()) == ["unchanged", "unchanged"]
    assert hub.revision == revision


def test_an_edit_keeps_the_identity_and_only_content_counts_as_a_generation(client):
    [first] = client.apply(job())
    [labelled] = client.apply(with_metadata(job(), labels={"team": "a"}))
    [scaled] = client.apply(job(children=2))
    assert [r.metadata.generation for r in (first, labelled, scaled)] == [1, 1, 2]
    assert first.metadata.uid == scaled.metadata.uid


@pytest.mark.parametrize("fault", [config_map("Not_A_Name"), config_map("good")])
def test_one_fault_stores_nothing(hub, client, fault):
    objects = map(orjson.dumps, [config_map("good"), fault])
    error = hub.refusal("Apply", pb.ApplyRequest(objects=objects))
    trailer = dict(error.trailing_metadata())["hyperfed-problems-bin"]
    [problem] = pb.Problems.FromString(trailer).problems
    assert (problem.index, problem.path) == (1, "metadata.name")
    assert client.list("cm") == []


def test_an_edit_since_the_read_is_a_conflict(client):
    [read] = client.apply(config_map())
    client.apply(config_map(value="2"))
    with pytest.raises(ConflictError, match="edited after"):
        client.apply(config_map("other"), read.to_dict() | {"data": {"key": "3"}})
    assert [item.to_dict()["data"] for item in client.list("cm")] == [{"key": "2"}]


def test_of_racing_edits_one_wins(client):
    [read] = client.apply(config_map())

    def edit(number):
        try:
            return effects(client, read.to_dict() | {"data": {"key": f"v{number}"}})[0]
        except ConflictError:
            return "conflict"

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(edit, range(8))) == ["configured", *["conflict"] * 7]


def test_a_status_change_is_no_conflict(client, member):
    [read] = client.apply(job())
    member("west")
    running = client.wait(read, condition="Running", timeout=30)
    assert running.metadata.resource_version != read.metadata.resource_version
    assert effects(client, with_metadata(read.to_dict(), labels={"a": "b"})) == ["configured"]


def test_generate_name_makes_a_new_object_each_time(client):
    obj = job() | {"metadata": {"generateName": "run-"}}
    made = names([*client.apply(obj, obj), *client.apply(obj)])
    assert len(set(made)) == 3
    assert all(name.startswith("run-") and len(name) == 9 for name in made)
    assert names(client.list("hj")) == sorted(made)


def test_a_dry_run_stores_nothing(hub, client):
    client.apply(config_map())
    revision = hub.revision
    assert effects(client, config_map(value="2"), job(), dry_run=True) == ["configured", "created"]
    assert hub.revision == revision


def test_more_objects_than_one_etcd_transaction_takes(client):
    assert set(effects(client, *(job(f"j{n}") for n in range(140)))) == {"created"}
    assert set(effects(client, *(job(f"j{n}", 2) for n in range(140)))) == {"configured"}
    assert [item.metadata.generation for item in client.list("hj")] == [2] * 140
    assert client.get("hj", "j139").status.waiting.position == 140


def test_a_patch_outlasts_an_apply_that_does_not_mention_it(client):
    client.apply(config_map(labels={"mine": "1"}))
    client.patch("cm", "settings", patch={"metadata": {"labels": {"extra": "x"}}})
    assert effects(client, config_map(labels={"mine": "1"})) == ["unchanged"]
    assert client.apply(config_map())[0].metadata.labels == {"extra": "x"}
    assert client.apply(config_map(labels={"extra": "y"}))[0].metadata.labels == {"extra": "y"}
    assert client.apply(config_map())[0].metadata.labels == {}


def test_what_a_patch_may_not_set_does_not_come_back_with_an_apply(client):
    client.apply(config_map())
    patch = {"status": {"phase": "Odd"}, "metadata": {"finalizers": ["a/b"]}}
    client.patch("cm", "settings", patch=patch)
    [result] = client.apply_detailed(config_map())
    assert result.effect == "unchanged"
    assert "status" not in result.resource.to_dict()


def test_an_apply_is_checked_together_with_what_patches_set(client):
    client.apply(job(children=3))
    client.patch("hj", "llm", patch={"spec": {"minAvailable": 3}})
    with pytest.raises(InvalidError, match=r"minAvailable.*earlier patch"):
        client.apply(job(children=2))


@pytest.mark.parametrize(
    "patch",
    [
        {"metadata": {"name": "other"}},
        {"metadata": {"namespace": "other"}},
        {"metadata": {"name": None, "generateName": "x"}},
        {"kind": "Secret", "data": None},
        {"data": {"key": 1}},
    ],
)
def test_a_bad_patch_changes_nothing(client, patch):
    before = client.apply(config_map())
    with pytest.raises(InvalidError):
        client.patch("cm", "settings", patch=patch)
    assert client.list("cm", all_namespaces=True) == before


def test_a_suspension_frees_the_cluster_and_outlasts_an_apply(client, member):
    west = member("west")
    [llm] = client.apply(job())
    until(lambda: west.running)
    client.suspend(llm)
    client.apply(job())
    client.wait(llm, condition="Suspended", timeout=30)
    until(lambda: not west.running)
    client.resume(llm)
    assert client.wait(llm, condition="Running", timeout=30).status.children[0].attempt == 2


def test_children_may_not_share_a_name(client):
    client.apply(hyperjob(group(name="c"), name="a-b"))
    for rival in (hyperjob(group(name="b-c"), name="a"), vcjob(name="a-b-c-0")):
        with pytest.raises(InvalidError, match="a-b-c-0 already belongs to hyperjob a-b"):
            client.apply(rival)
    assert effects(client, vcjob(name="a-b-c-0"), namespace="other") == ["created"]
    client.delete("hj/a-b")
    assert effects(client, vcjob(name="a-b-c-0")) == ["created"]


def test_a_running_template_changes_only_with_restart(client, member):
    west = member("west")
    client.wait(*client.apply(job()), condition="Running", timeout=30)
    edited = copy.deepcopy(job())
    [task] = edited["spec"]["replicatedJobs"][0]["templateSpec"]["tasks"]
    task["template"]["spec"]["containers"][0]["image"] = "train:2"
    with pytest.raises(InvalidError, match=r"image: can't change .*--restart"):
        client.apply(edited)
    client.apply(edited, restart=True)
    until(lambda: "train:2" in str(west.manifests["llm-trainer-0"]))


def test_a_finished_job_is_immutable(client, member):
    west = member("west")
    [llm] = client.apply(job())
    until(lambda: west.running)
    west.finish()
    client.wait(llm, timeout=30)
    assert effects(client, job()) == ["unchanged"]
    with pytest.raises(InvalidError, match="has ended as Completed"):
        client.apply(job(children=2), restart=True)


def test_deleting_a_job_removes_its_children_and_its_records(hub, client, member):
    west = member("west")
    [llm] = client.apply(job(children=2))
    until(lambda: len(west.running) == 2)
    client.delete(llm)
    with pytest.raises(NotFoundError, match="no hyperjob llm in namespace default"):
        client.get(llm)
    until(lambda: not west.running)
    until(lambda: not [key for key in hub.stored_keys() if llm.metadata.uid in key])


def test_a_delete_spares_a_successor(client):
    [first] = client.apply(config_map())
    client.delete(first)
    second = client.apply(config_map())
    with pytest.raises(ConflictError):
        client.delete(first)
    assert client.list("cm") == second


def test_a_cluster_goes_only_when_it_is_empty(client, member):
    west = member("west")
    client.apply(job())
    until(lambda: west.running)
    with pytest.raises(InvalidError, match="still has llm-trainer-0"):
        client.delete("cluster/west")
    client.delete("hj/llm")
    until(lambda: client.get("cluster/west").status.jobs == 0)
    client.delete("cluster/west")
    assert "removed" in until(lambda: west.error).details()
    assert client.list("cluster") == []


def test_a_secret_reaches_only_the_cluster_that_needs_it(hub, client, member):
    west, east = member("west"), member("east")
    volume = {"name": "login", "secret": {"secretName": "login"}}
    needy = job(pod={"volumes": [volume]}, clusterNames=["west"])
    shown = [*client.apply(secret(), needy), *client.plan(secret(), needy)]
    until(lambda: west.running)
    encoded = west.dependencies["login"]["data"]["password"]
    assert base64.b64decode(encoded) == b"hunter2-hunter2"
    assert east.dependencies == {}
    shown += [client.get("secret/login"), *client.list("secret"), next(client.watch("secret"))]
    shown += [hub.call("Delete", pb.DeleteRequest(kind="secret", name="login")), hub.log]
    text = str([item.to_dict() if hasattr(item, "to_dict") else item for item in shown])
    assert "<hidden>" in text
    assert encoded not in text
    assert "hunter2" not in text


def test_a_patched_secret_stays_hidden(client):
    client.apply(secret())
    client.patch("secret/login", patch={"stringData": {"pin": "open-sesame"}})
    [result] = client.apply_detailed(secret())
    assert "open-sesame" not in str(result.resource.to_dict())
    assert result.resource.to_dict()["data"] == {"password": "<hidden>", "pin": "<hidden>"}
    assert result.effect == "unchanged"


def test_an_exported_secret_can_not_overwrite_the_real_one(client):
    with pytest.raises(InvalidError, match="must be base64"):
        client.apply(*client.apply(secret()))


def test_a_queue_shows_its_use(client, member):
    member("west")
    queue = manifest(registry.QUEUE, "default", spec={"capability": {"nvidia.com/gpu": 8}})
    _, first, _ = client.apply(queue, job("first"), job("second"))
    client.wait(first, condition="Running", timeout=30)
    status = client.get("queue/default").status
    assert (status.allocated["nvidia.com/gpu"], status.pending) == ("8", 1)


def test_the_default_queue_is_listed_with_its_use_although_nobody_applied_it(client, member):
    member("west", nodes=1)
    first, _ = client.apply(job("first"), job("second"))
    client.wait(first, condition="Running", timeout=30)
    [listed] = client.list("queue")
    assert listed.to_dict() == client.get("queue/default").to_dict()
    assert (listed.name, listed.status.allocated["nvidia.com/gpu"]) == ("default", "8")
    assert listed.status.pending == 1
    client.delete(listed)
    assert len(client.list("queue")) == 1
