import pytest

from hyperfed.pods import REQUIRED, NodeRules, Taint, pod_requests, read_tolerations, untolerated


def cpu(amount, side="requests", **fields):
    return {"resources": {side: {"cpu": amount}}, **fields}


SIDECAR = cpu(2, restartPolicy="Always")
BOTH = {"resources": {"requests": {"cpu": 1}, "limits": {"cpu": 4}}}
CHARGES = {
    "containers add up": ({"containers": [cpu(1), cpu(2)]}, 3),
    "a limit stands in for a request": ({"containers": [cpu(2, "limits"), BOTH]}, 3),
    "a larger init container wins": ({"initContainers": [cpu(5)], "containers": [cpu(1)]}, 5),
    "a sidecar keeps running": ({"initContainers": [SIDECAR], "containers": [cpu(1)]}, 3),
    "a sidecar runs beside later ones": ({"initContainers": [SIDECAR, cpu(5)]}, 7),
    "but not beside earlier ones": ({"initContainers": [cpu(5), SIDECAR]}, 5),
    "the pod's own request wins": (cpu(8, containers=[cpu(1)]), 8),
    "the pod's own limit does not": (cpu(8, "limits", containers=[cpu(1)]), 1),
    "overhead is added": ({"containers": [cpu(1)], "overhead": {"cpu": 1}}, 2),
}


@pytest.mark.parametrize(("spec", "cpus"), CHARGES.values(), ids=CHARGES)
def test_requests(spec, cpus):
    assert pod_requests(spec) == {"cpu": cpus * 1000, "pods": 1000}


@pytest.mark.parametrize(
    ("toleration", "tolerated"),
    [
        ({"operator": "Exists"}, True),
        ({"key": "team", "value": "a"}, True),
        ({"key": "team", "operator": "Exists", "effect": "NoSchedule"}, True),
        ({"key": "team"}, False),
        ({"key": "other", "operator": "Exists"}, False),
        ({"key": "team", "value": "a", "effect": "NoExecute"}, False),
    ],
)
def test_tolerations(toleration, tolerated):
    taints = [Taint("soft", effect="PreferNoSchedule"), Taint("team", "a")]
    assert untolerated(taints, read_tolerations([toleration])) == (None if tolerated else taints[1])


def any_of(*terms):
    return {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": list(terms)}}}}


def gpu(model):
    return {"matchExpressions": [{"key": "gpu", "operator": "In", "values": [model]}]}


@pytest.mark.parametrize(
    ("spec", "selected"),
    [
        ({}, True),
        ({"nodeSelector": {"gpu": "h100"}}, True),
        (any_of(gpu("a100"), gpu("h100")), True),
        (any_of(gpu("h100")) | {"nodeSelector": {"pool": "a"}}, False),
        (any_of({}), False),
        ({"nodeName": "n1"}, True),
        (any_of(gpu("h100")) | {"nodeName": "n2"}, False),
    ],
)
def test_node_rules(spec, selected):
    assert NodeRules.of(spec).selects("n1", {"gpu": "h100"}) is selected
