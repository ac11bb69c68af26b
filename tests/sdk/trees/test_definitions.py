"""Tests kinds that users define: the checks of a definition, its trees, and the outline."""

import pytest

from hyperfed import registry
from hyperfed.errors import InvalidError
from hyperfed.kinds.reading import part_of, parts_of, state_of
from hyperfed.trees import build_tree, read_definition, with_outline
from tests.sdk.manifests.builders import GPU
from tests.sdk.trees.builders import component, karta, pod, totals, trainer, tree_of

ROOT = "spec.structureDefinition.rootComponent"
CHILD = "spec.structureDefinition.childComponents"
GROUPS = {
    "instanceIdPath": ".spec.groups[].name",
    "specDefinition": {"podTemplateSpecPath": ".spec.groups[].template"},
    "scaleDefinition": {"replicasPath": ".spec.groups[] | .replicas // 1"},
    "podSelector": {"componentInstanceSelector": {"idPath": '.metadata.labels["group"]'}},
}
TWO_GROUPS = [{"name": "a", "replicas": 2, "template": pod(1)}, {"name": "b", "template": pod(4)}]


def refusal(action, *arguments):
    with pytest.raises(InvalidError) as caught:
        action(*arguments)
    return str(caught.value)


def outlined(obj, definition):
    return with_outline(obj, read_definition(definition))


@pytest.mark.parametrize("generation", registry.DEFINITIONS, ids=lambda kind: kind.name)
def test_both_generations_add_a_kind(generation):
    definition = karta(component("worker"), generation=generation)
    obj = trainer(worker={"replicas": 3, "template": pod("0.1")})
    assert read_definition(definition).kind.key == "trainer.example.com"
    assert totals(tree_of(obj, definition)) == (3, 3, "300m", "300m")


FAULTS = {
    "a cycle through the root": (
        karta(component("a"), ownerRef="a"),
        f"{ROOT}.ownerRef: the owners form a cycle: 'trainer' -> 'a' -> 'trainer'",
    ),
    "a cycle beside the root": (
        karta(component("leaf", "a"), component("a", "b"), component("b", "a")),
        f"{CHILD}[1].ownerRef: the owners form a cycle: 'a' -> 'b' -> 'a'",
    ),
    "an unknown owner": (
        karta(component("a", "trainr")),
        f"{CHILD}[0].ownerRef: there is no component 'trainr' (did you mean trainer?)",
    ),
    "no owner": (karta(component("a", None)), f"{CHILD}[0].ownerRef: is required"),
    "a name twice": (karta(component("a"), component("a")), f"{CHILD}[1].name: 'a' is used twice"),
    "no status": (karta(statusDefinition=None), f"{ROOT}.statusDefinition: is required"),
    "no kind": (karta(kind=None), f"{ROOT}.kind: is required"),
    "a reserved kind": (
        karta(kind={"group": "rbac.authorization.k8s.io", "version": "v1", "kind": "Role"}),
        f"{ROOT}.kind: 'Role' of 'rbac.authorization.k8s.io/v1' can't be defined",
    ),
    "two forms of spec": (
        karta(specDefinition={"podTemplateSpecPath": ".a", "podSpecPath": ".b"}),
        f"{ROOT}.specDefinition: has podTemplateSpecPath and podSpecPath",
    ),
    "instances without a selector": (
        karta(instanceIdPath=".a"),
        f"{ROOT}.instanceIdPath: instanceIdPath and podSelector.componentInstanceSelector go",
    ),
    "a misspelt field": (
        karta(scaleDefinition={"replicaPath": ".a"}),
        f"{ROOT}.scaleDefinition.replicaPath: is not a known field (did you mean replicasPath?)",
    ),
    "bad jq": (
        karta(scaleDefinition={"replicasPath": ".a | (1"}),
        f"{ROOT}.scaleDefinition.replicasPath: is not usable as jq: syntax error",
    ),
}


@pytest.mark.parametrize(("definition", "start"), FAULTS.values(), ids=FAULTS)
def test_a_faulty_definition_is_refused_by_path(definition, start):
    [fault] = refusal(read_definition, definition).splitlines()
    assert fault.startswith(start)


def test_fields_without_effect_are_named():
    definition = karta(suspendDefinition={"suspendActions": [{"path": ".a", "value": "true"}]})
    gangs = [{"name": "all", "members": [{"componentName": "trainer"}]}]
    definition["spec"]["optimizationInstructions"] = {"gangScheduling": {"podGroups": gangs}}
    assert [warning.path for warning in read_definition(definition).warnings] == [
        f"{ROOT}.suspendDefinition",
        "spec.optimizationInstructions.gangScheduling",
    ]


def test_a_scale_with_only_a_minimum_has_no_maximum():
    obj = trainer(worker={"minReplicas": 3, "template": pod(2)})
    assert totals(tree_of(obj, karta(component("worker")))) == (3, None, "6", None)


def test_a_root_and_a_parent_count_their_own_pods_beside_their_childrens():
    own = {"podTemplateSpecPath": ".spec.template"}
    definition = karta(component("leader"), component("worker", "leader"), specDefinition=own)
    obj = trainer(
        template=pod(1),
        leader={"replicas": 2, "template": pod(2)},
        worker={"replicas": 6, "template": pod(4)},
    )
    tree = tree_of(obj, definition)
    assert (totals(tree), totals(tree["children"][0])) == ((9, 9, "29", "29"), (8, 8, "28", "28"))


def test_the_children_of_several_instances_count_once():
    definition = karta(component("group", **GROUPS), component("helper", "group"))
    tree = tree_of(trainer(groups=TWO_GROUPS, helper={"template": pod(8)}), definition)
    assert totals(tree) == (4, 4, "14", "14")
    assert [node["name"] for node in tree["children"][0]["children"]] == ["a", "b", "helper"]


def test_the_longest_chain_of_owners_has_an_outline():
    chain = [component(f"c{i}", f"c{i - 1}" if i else "trainer") for i in range(100)]
    assert build_tree(outlined(trainer(), karta(*chain))).totals.pods == (100, 100, 100)
    assert "100" in refusal(read_definition, karta(*chain, component("more")))


def test_a_list_that_is_left_out_has_no_instances():
    assert totals(tree_of(trainer(), karta(component("group", **GROUPS)))) == (0, 0, "0", "0")


@pytest.mark.parametrize("template", [None, "text", {"spec": {}}, pod("many")])
def test_resources_that_cannot_be_read_are_unknown(template):
    tree = tree_of(trainer(a={"replicas": 2, "template": template}), karta(component("a")))
    assert tree["pods"] == {"min": 2, "max": 2}
    assert tree["resources"] == {"min": None, "max": None, "unknown": True}


@pytest.mark.parametrize(
    "form",
    [
        {"podSpecPath": ".spec.pod", "metadataPath": ".spec.meta"},
        {"podTemplateSpecPath": "{spec: .spec.pod} # made up"},
        {"fragmentedPodSpecDefinition": {"containersPath": ".spec.pod.containers"}},
        {"fragmentedPodSpecDefinition": {"resourcesPath": ".spec.pod.containers[0].resources"}},
        {
            "fragmentedPodSpecDefinition": {
                "containerPath": ".spec.pod.containers[0]",
                "resourcesPath": ".spec.pod.containers[0].resources",
            }
        },
    ],
)
def test_every_form_of_spec_gives_the_same_tree_before_and_after_outlining(form):
    obj, definition = trainer(pod=pod(2)["spec"]), karta(specDefinition=form)
    tree = tree_of(obj, definition)
    assert totals(tree) == (1, 1, "2", "2")
    assert build_tree(outlined(obj, definition)).to_json() == tree


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"scaleDefinition": {"replicasPath": ".spec.groups[].replicas // 1"}}, "1 results for 2"),
        ({"scaleDefinition": {"replicasPath": ".spec.groups[].name"}}, "'a', which is no count"),
        ({"scaleDefinition": {"replicasPath": "1, -1"}}, "-1, which is no count"),
        ({"scaleDefinition": {"replicasPath": "1, 1.5"}}, "1.5, which is no count"),
        ({"instanceIdPath": '"a", "a"'}, "gives 'a' twice"),
        ({"instanceIdPath": ".spec.groups[].id"}, "null, which is no name"),
        ({"instanceIdPath": ".spec.groups[].ids[]"}, "Cannot iterate over null"),
        ({"instanceIdPath": ".spec.groups.name"}, "Cannot index array"),
    ],
)
def test_results_that_make_no_sense_are_refused(fields, words):
    definition = karta(component("group", **GROUPS | fields))
    assert words in refusal(tree_of, trainer(groups=TWO_GROUPS), definition)


def test_an_outline_names_the_templates_so_that_later_changes_show():
    obj = trainer(groups=[TWO_GROUPS[0], {"name": "b", "template": pod(4)}])
    result = outlined(obj, karta(component("group", **GROUPS)))
    result["spec"]["groups"][1]["template"] = pod(8)
    assert "annotations" not in obj["metadata"]
    assert [(part.name, part.pods, part.metadata_at) for part in parts_of(result)] == [
        ("group/a", 2, ("spec", "groups", 0, "template", "metadata")),
        ("group/b", 1, ("spec", "groups", 1, "template", "metadata")),
    ]
    assert build_tree(result).totals.min == {GPU: 10_000}


@pytest.mark.parametrize(
    ("worker", "start"),
    [
        ({"template": pod("many")}, "spec.worker.template.spec.containers[0].resources.limits"),
        ({"template": pod(1, tolerations="all")}, "spec.worker.template.spec.tolerations: must"),
        ({"template": pod(1) | {"metadata": []}}, "spec.worker.template.metadata: must"),
        ({"template": pod(1), "replicas": 100_001}, "spec: 100,001 pods are over the limit"),
    ],
)
def test_pods_that_could_not_be_placed_get_no_outline(worker, start):
    assert refusal(outlined, trainer(worker=worker), karta(component("worker"))).startswith(start)


def test_an_operator_may_fill_in_names_images_and_volumes():
    container = {"volumeMounts": [{"name": "data", "mountPath": "/data"}]}
    obj = trainer(worker={"template": {"spec": {"containers": [container], "concurrency": 4}}})
    assert outlined(obj, karta(component("worker")))["spec"] == obj["spec"]


def test_selectors_tell_apart_the_pods_of_a_shared_template():
    def role(name):
        selector = {"componentTypeSelector": {"keyPath": ".metadata.labels.role", "value": name}}
        shared = {"podTemplateSpecPath": f".spec.{name}.template // .spec.template"}
        return component(name, specDefinition=shared, podSelector=selector)

    obj = outlined(trainer(template=pod(1)), karta(role("leader"), role("worker")))
    assert [part.metadata_at for part in parts_of(obj)] == [None, None]
    roles = [{"metadata": {"labels": {"role": role}}} for role in ("leader", "worker", "other")]
    assert [part_of(obj, each) for each in roles] == ["leader", "worker", ""]


NOT_READY = [{"type": "Ready", "state": "False"}, {"type": "Stuck", "state": "False"}]
RULES = {
    "phaseDefinition": {"path": ".status.phase"},
    "conditionsDefinition": {"path": ".status.conditions", "statusFieldName": "state"},
    "statusMappings": {
        "initializing": [{"byConditions": [{"type": "Ready", "status": "False"}]}],
        "running": [{"byExpression": {"expression": ".status.up > 0", "expectedResult": "true"}}],
        "completed": [{"byPhase": "Done"}],
        "failed": [
            {"byConditions": [{"type": "Ready", "status": "False"}]},
            {"byPhase": "Done", "byConditions": [{"type": "Stuck", "reason": "OOM"}]},
        ],
    },
}


@pytest.mark.parametrize(
    ("status", "words", "state"),
    [
        ({"phase": "New"}, ("Undefined",), ("Pending", "", "")),
        ({"up": 2}, ("Running",), ("Running", "", "")),
        ({"up": 1, "phase": "Done"}, ("Running", "Completed"), ("Completed", "", "")),
        ({"conditions": NOT_READY}, ("Failed", "Initializing"), ("Pending", "", "")),
        (
            {"phase": "Done", "conditions": [{"type": "Stuck", "reason": "OOM", "message": "no"}]},
            ("Failed", "Completed"),
            ("Failed", "OOM", "no"),
        ),
        ({"conditions": [3, None], "phase": {}}, ("Undefined",), ("Pending", "", "")),
    ],
)
def test_status_in_a_tree_and_as_an_agent_reads_it(status, words, state):
    definition = read_definition(karta(statusDefinition=RULES))
    assert build_tree(trainer() | {"status": status}, definition).status == words
    assert state_of(with_outline(trainer(), definition) | {"status": status}) == state


def test_an_expression_that_runs_away_is_refused_or_leaves_the_status_unread():
    hungry = 'if .status then "x" * (1e9 * .status.up) else 1 end'
    running = [{"byExpression": {"expression": hungry, "expectedResult": "1"}}]
    definition = karta(statusDefinition={"statusMappings": {"running": running}})
    started = {"status": {"up": 1}}
    assert "needs more than 256 MiB" in refusal(outlined, trainer() | started, definition)
    assert state_of(outlined(trainer(), definition) | started).reason == "StatusUnreadable"
