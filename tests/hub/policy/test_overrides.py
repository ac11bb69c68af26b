"""Tests what each overrider does to the object that a member gets."""

import pytest
from jsonpointer import resolve_pointer

from hyperfed import registry
from hyperfed_hub.lifecycle.validation import override_problems, override_trials
from tests.hub import builders as b
from tests.hub.builders import job, only, override
from tests.hub.world import World

MAIN = "/spec/tasks/0/template/spec/containers/0"
NOTES = "/metadata/annotations"


def subject(image="hub.example:5000/ml/train:1"):
    container = {"name": "main", "image": image, "command": ["run"], "args": ["-v", "-q"]}
    notes = {"json": '{"lr": 1}', "yaml": "lr: 1\n", "bomb": "a: &x 1\nb: *x\n", "broken": "{"}
    workload = job(pods=2, pod={"containers": [container]})
    return b.with_metadata(workload, labels={"team": "x"}, annotations=notes)


def step(overrider, operator, value=None, **fields):
    return {overrider: [{"operator": operator, **({"value": value} if value else {}), **fields}]}


def patch(path, value=None, operator="replace"):
    return step("plaintext", operator, value, path=path)


def words(field, operator, *value):
    return step(f"{field}Overrider", operator, list(value), containerName="main")


def embedded(key, language, path="/lr"):
    patches = [{"subPath": path, "operator": "replace", "value": 2}]
    return {"fieldOverrider": [{"fieldPath": f"{NOTES}/{key}", language: patches}]}


@pytest.mark.parametrize(
    ("image", "component", "operator", "value", "expected"),
    [
        ("r.io:50/ml/t:1", "Registry", "replace", "m.io", "m.io/ml/t:1"),
        ("r.io:50/ml/t:1", "Registry", "remove", None, "ml/t:1"),
        ("ml/t", "Registry", "replace", "m.io", "m.io/ml/t"),
        ("localhost/t:1", "Repository", "replace", "u/v", "localhost/u/v:1"),
        ("r.io/t:1", "Repository", "add", "-rocm", "r.io/t-rocm:1"),
        ("r.io:50/t", "Tag", "replace", "2", "r.io:50/t:2"),
        ("t:1", "Tag", "add", "-cuda", "t:1-cuda"),
        ("t:1", "Tag", "remove", None, "t"),
        ("t@sha256:ab", "Tag", "replace", "2", "t:2"),
        ("t:1", "Tag", "replace", "sha256:ab", "t@sha256:ab"),
        ("t:1@sha256:ab", "Registry", "replace", "m.io", "m.io/t:1@sha256:ab"),
    ],
)
@pytest.mark.parametrize("where", [{}, {"predicate": {"path": f"{MAIN}/image"}}])
def test_images(image, component, operator, value, expected, where):
    rule = step("imageOverrider", operator, value, component=component, **where)
    world = World(override(**rule), subject(image), a=1)
    assert resolve_pointer(world.manifests()["a"], f"{MAIN}/image") == expected


CHANGES = {
    "command": (words("command", "add", "it"), f"{MAIN}/command", ["run", "it"]),
    "args": (words("args", "remove", "-v"), f"{MAIN}/args", ["-q"]),
    "label": (step("labelsOverrider", "replace", {"team": "y"}), "/metadata/labels/team", "y"),
    "absent label": (step("labelsOverrider", "replace", {"n": "y"}), "/metadata/labels/n", None),
    "annotation": (step("annotationsOverrider", "add", {"n": "y"}), f"{NOTES}/n", "y"),
    "removal": (step("annotationsOverrider", "remove", {"json": ""}), f"{NOTES}/json", None),
    "embedded JSON": (embedded("json", "json"), f"{NOTES}/json", '{"lr":2}'),
    "embedded YAML": (embedded("yaml", "yaml"), f"{NOTES}/yaml", "lr: 2\n"),
    "plaintext": (patch(f"{MAIN}/args/-", "-x", "add"), f"{MAIN}/args", ["-v", "-q", "-x"]),
    "plaintext comes last": (
        patch(f"{MAIN}/args", ["-z"]) | words("args", "add", "-y"),
        f"{MAIN}/args",
        ["-z"],
    ),
    "fewer pods": (patch("/spec/tasks/0/replicas", 1), "/spec/minAvailable", 1),
    "more pods are still one gang": (patch("/spec/tasks/0/replicas", 5), "/spec/minAvailable", 5),
    "a minimum of its own": (patch("/spec/minAvailable", 1), "/spec/minAvailable", 1),
}


@pytest.mark.parametrize(("overriders", "path", "expected"), CHANGES.values(), ids=CHANGES)
def test_overriders(overriders, path, expected):
    world = World(override(**overriders), subject(), a=1)
    assert resolve_pointer(world.manifests()["a"], path, None) == expected


FAULTS = {
    "missing path": (patch("/spec/nothing/here", 1), "the job has no /spec/nothing/here"),
    "index past the end": (patch("/spec/tasks/7", operator="remove"), "has no /spec/tasks/7"),
    "path into a string": (patch("/spec/queue/0", "x"), "the job has no /spec/queue/0"),
    "invalid value": (patch("/spec/tasks/0/replicas", "many"), "makes the job invalid"),
    "no spec": (patch("/spec", operator="remove"), "makes the job invalid"),
    "tasks that are none": (patch("/spec/tasks", [1]), "makes the job invalid"),
    "no metadata": (patch("/metadata", operator="remove"), "makes the job invalid"),
    "new name": (patch("/metadata/name", "other"), "its kind, namespace and name must stay"),
    "broken JSON": (embedded("broken", "json"), "holds no valid JSON"),
    "YAML anchors": (embedded("bomb", "yaml"), "uses anchors"),
    "missing inner path": (embedded("json", "json", "/none"), "within it, /none"),
    "image that is no text": (
        step("imageOverrider", "remove", component="Tag", predicate={"path": "/spec"}),
        "/spec is not a string",
    ),
}


@pytest.mark.parametrize(("overriders", "message"), FAULTS.values(), ids=FAULTS)
def test_a_bad_override_is_named_and_changes_nothing_that_runs(overriders, message):
    world = World(subject(), a=1)
    before = world.placement()
    world.apply(override(**overriders), b.with_metadata(subject(), name="next"))
    assert world.placement() == before
    text, never = world.reasons("next")["a"]
    assert text.startswith("OverridePolicy patch")
    assert message in text
    assert never
    [problem] = override_problems(
        override_trials(world.state.workloads[world.uids["next"]], world.state.catalog)
    )
    assert problem.message == f"in a, {text}"


def test_policies_apply_from_the_widest_to_the_closest():
    def adding(name, **fields):
        return override(name, **fields, **words("args", "add", name))

    world = World(
        adding("by-name", selector=b.selecting(name="job")),
        adding("kind-2", selector=b.selecting()),
        adding("kind-1", selector=b.selecting()),
        adding("wide", selector=b.selecting(name="job"), kind=registry.CLUSTER_OVERRIDE_POLICY),
        adding("elsewhere", target=only("b")),
        subject(),
        a=1,
    )
    args = resolve_pointer(world.manifests()["a"], f"{MAIN}/args")
    assert args[2:] == ["wide", "kind-1", "kind-2", "by-name"]


def test_a_child_is_fitted_as_its_cluster_gets_it():
    swap = patch(f"{MAIN}/resources", {"limits": {"amd.com/gpu": 4}})
    amd = [b.node(0, {"amd.com/gpu": 4})]
    world = World(override(target=only("b"), **swap), b.gang(), a=1, b=amd)
    assert world.running() == {"a": 1, "b": 1}


def test_a_path_into_the_hyperjob_concerns_one_group():
    rule = patch("/spec/replicatedJobs/1/templateSpec/maxRetry", 9)
    world = World(override(**rule), b.hyperjob(b.part("x"), b.part("y"), name="job"), a=2)
    assert [c.template.spec["maxRetry"] for c in world.placement().children.values()] == [3, 9]
