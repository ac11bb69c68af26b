"""Tests Karmada's propagation and override policies."""

import pytest

from hyperfed import registry
from hyperfed.manifests import check
from tests.sdk.manifests.builders import fault, manifest, warnings

JOBS = {"apiVersion": "batch.volcano.sh/v1alpha1", "kind": "Job"}
TERM = {"affinityName": "first"}


def policy(*selectors, **spec):
    spec = {"resourceSelectors": list(selectors or [JOBS]), **spec}
    return manifest(registry.PROPAGATION_POLICY, spec=spec)


def placed(**placement):
    return policy(placement=placement)


def recycling(mode):
    application = {"decisionConditions": {}, "purgeMode": mode}
    return policy(propagateDeps=True, failover={"application": application})


def by_field(**expression):
    return placed(clusterAffinity={"fieldSelector": {"matchExpressions": [expression]}})


def override(spec=None, **overriders):
    spec = {"overrideRules": [{"overriders": overriders}], **(spec or {})}
    return manifest(registry.OVERRIDE_POLICY, spec=spec)


def patch(path="/a", **fields):
    return override(plaintext=[{"path": path, "operator": "add", "value": 1} | fields])


WEIGHTLESS = {"staticWeightList": [{"targetCluster": {}, "weight": 0}]}
EMBEDDED = [{"subPath": "/a", "operator": "remove"}]
PAUSED = {"dispatching": True, "dispatchingOnClusters": {"clusterNames": ["a"]}}
REFUSED = [
    (policy(resourceSelectors=[]), "must not be empty"),
    (policy(JOBS | {"namespace": "other"}), "the policy's own namespace"),
    (policy(JOBS | {"labelSelector": {"matchLabels": {"a": "b c"}}}), "may have only"),
    (policy(preemption="Always"), "name: is required when preemption is Always"),
    (policy(suspension=PAUSED), "not both"),
    (policy(failover={"application": {"decisionConditions": {}}}), "needs propagateDeps: true"),
    (policy(clusterAffinity={}), "a field of placement; is this indented too little?"),
    (placed(clusterAffinity={}, clusterAffinities=[TERM]), "can't stand beside clusterAffinity"),
    (placed(clusterAffinities=[TERM, TERM]), "'first' is used twice"),
    (placed(clusterAffinities=[{"affinityName": "a" * 33}]), "at most 32"),
    (
        placed(clusterAffinities=[TERM | {"overflowAffinities": [{"affinityName": "b"}]}]),
        "Aggregated or by dynamicWeight",
    ),
    (by_field(key="city", operator="In", values=["a"]), "not 'city'"),
    (by_field(key="zone", operator="Exists"), "not 'Exists'"),
    (by_field(key="zone", operator="In"), "at least one value"),
    (placed(clusterTolerations=[{"operator": "Equals"}]), "did you mean Equal?"),
    (placed(spreadConstraints=[{"spreadByField": "zone", "spreadByLabel": "a"}]), "not both"),
    (placed(spreadConstraints=[{"minGroups": 3, "maxGroups": 2}]), "below the 3 of minGroups"),
    (placed(spreadConstraints=[{}, {"spreadByField": "cluster"}]), "'cluster' is used twice"),
    (placed(replicaScheduling={"weightPreference": WEIGHTLESS}), "weight: must be at least 1"),
    (policy(preserveResourcesOnDeletion=True), "preserveResourcesOnDeletion: can't be honoured"),
    (
        placed(workloadAffinity={"affinity": {"groupByLabelKey": "a"}}),
        "Affinity: can't be honoured",
    ),
    (recycling("Never"), "purgeMode: Never can't be honoured"),
    (patch("spec.queue"), "is not a JSON pointer"),
    (patch("/a~b"), "write ~ as ~0"),
    (patch(value=None), "value: is required for add"),
    (patch(operator="move"), "not 'move'"),
    (override({"targetCluster": {}}), "beside the older"),
    (
        override(imageOverrider=[{"component": "Tag", "operator": "replace"}]),
        "required for replace",
    ),
    (override(argsOverrider=[{"containerName": "a", "operator": "replace"}]), "not 'replace'"),
    (override(labelsOverrider=[{"operator": "add", "value": {"a": "b c"}}]), "may have only"),
    (
        override(fieldOverrider=[{"fieldPath": "/a", "json": EMBEDDED, "yaml": EMBEDDED}]),
        "not both",
    ),
]


@pytest.mark.parametrize(("obj", "expected"), REFUSED, ids=[text for _, text in REFUSED])
def test_refused(obj, expected):
    assert expected in fault(obj)


@pytest.mark.parametrize(
    "obj",
    [
        placed(spreadConstraints=[{"spreadByField": "region", "minGroups": 2}]),
        placed(clusterTolerations=[{"effect": "NoSchedule"}]),
        policy(propagateDeps=True, conflictResolution="Abort", schedulerName="default-scheduler"),
        policy(failover={"cluster": {"purgeMode": "Gracefully"}}),
        recycling("Immediately"),
        override({"overriders": {}}),
        patch(value=False),
    ],
)
def test_accepted_without_a_word(obj):
    assert warnings(obj) == []


@pytest.mark.parametrize(
    "obj",
    [
        policy({"apiVersion": "apps/v1", "kind": "DaemonSet"}),
        policy({"apiVersion": "v1", "kind": "Secret"}),
        policy(JOBS | {"name": "a", "labelSelector": {"matchLabels": {"a": "b"}}}),
        recycling("Gracefully"),
        policy(association=True),
        policy(schedulerName="mine"),
        policy(
            schedulePriority={"priorityClassSource": "KubePriorityClass", "priorityClassName": "a"}
        ),
        policy(JOBS | {"name": "a"}, preemption="Always"),
        policy(activationPreference="Lazy"),
        policy(conflictResolution="Overwrite"),
        policy(propagateDeps=False),
    ],
)
def test_what_has_no_effect_is_named(obj):
    [warning] = warnings(obj)
    assert "has no effect" in warning


def test_a_patch_keeps_the_nulls_inside_its_value():
    value = {"a": None, "b": [None]}
    [rule] = check(patch(value=value))[0]["spec"]["overrideRules"]
    assert rule["overriders"]["plaintext"][0]["value"] == value
