"""Builds small manifests and nodes for the hub's tests."""

from hyperfed import registry
from hyperfed.pods import HOSTNAME, REQUIRED, amounts
from hyperfed_hub.model.reports import Node
from tests.sdk.manifests.builders import GPU, group, hyperjob, manifest, task, vcjob, with_metadata

__all__ = ["GPU", "group", "hyperjob", "manifest", "task", "vcjob", "with_metadata"]

APART = {
    "affinity": {"podAntiAffinity": {REQUIRED: [{"topologyKey": HOSTNAME, "labelSelector": {}}]}}
}
"""For a pod spec: no two such pods on a node."""

AGGREGATED = {"replicaSchedulingType": "Divided", "replicaDivisionPreference": "Aggregated"}
DYNAMIC = {"weightPreference": {"dynamicWeight": "AvailableReplicas"}}


def node(gpus=8, resources=None, labels=None, **fields):
    has = {"cpu": 64, "memory": "512Gi", "pods": 110} | ({GPU: gpus} if gpus else {})
    return Node("", amounts(has | (resources or {})), labels or {}, **fields)


def asking(requests, **pod):
    """A pod spec's part, for `task(pod=...)`."""
    return {"containers": [{"name": "main", "image": "a", "resources": {"limits": requests}}]} | pod


def job(name="job", pods=1, gpus=8, pod=None, **spec):
    return vcjob(task(replicas=pods, gpus=gpus, pod=pod), name=name, **spec)


def part(name="g", children=1, pods=1, gpus=8, split=None, **fields):
    policy = {"splitPolicy": {"mode": split}} if split else {}
    return group(task(replicas=pods, gpus=gpus), name=name, replicas=children, **policy, **fields)


def gang(name="job", children=2, pods=1, gpus=8, split=None, template=None, **spec):
    return hyperjob(part("g", children, pods, gpus, split, spec=template), name=name, **spec)


def auto(pods, name="job", gpus=8, **spec):
    return gang(name, 1, pods, gpus, "auto", **spec)


def annotated(obj, **options):
    own = {f"hyperfed.io/{key.replace('_', '-')}": value for key, value in options.items()}
    return with_metadata(obj, annotations=obj["metadata"].get("annotations", {}) | own)


def selecting(kind=registry.VCJOB, **fields):
    return {"apiVersion": kind.api_version, "kind": kind.name, **fields}


def policy(name="policy", selector=None, spec=None, kind=registry.PROPAGATION_POLICY, **placement):
    own = {"resourceSelectors": [selector or selecting()], "placement": placement}
    return manifest(kind, name, spec=own | (spec or {}))


def only(*clusters):
    return {"clusterNames": list(clusters)}


def weighted(**weights):
    rules = [{"targetCluster": only(name), "weight": weight} for name, weight in weights.items()]
    return {"weightPreference": {"staticWeightList": rules}}


def override(name="patch", target=None, selector=None, kind=registry.OVERRIDE_POLICY, **overriders):
    rule = {"overriders": overriders} | ({"targetCluster": target} if target else {})
    selectors = {"resourceSelectors": [selector]} if selector else {}
    return manifest(kind, name, spec={"overrideRules": [rule], **selectors})


def queue(name="default", gpus=None, **spec):
    return manifest(registry.QUEUE, name, spec=spec | ({"capability": {GPU: gpus}} if gpus else {}))


def priority_class(name, value, **fields):
    return manifest(registry.PRIORITY_CLASS, name, value=value, **fields)
