"""Tests what a really running container is told."""

import pytest

from hyperfed_sandbox.standin.node.environment import MissingError, command_line, variables
from hyperfed_sandbox.standin.node.kubelet import pod_address
from hyperfed_sandbox.standin.node.pod_names import PodNames, Zone

POD = {"metadata": {"uid": "1", "annotations": {"a/b": "3"}}, "spec": {"containers": []}}
OBJECTS = {
    ("ConfigMap", "c"): {"data": {"A": "1", "B": "2"}},
    ("Secret", "s"): {"data": {"k": "eA=="}},
}


def taken(name, **source):
    return {"name": name, "valueFrom": source}


def test_variables_come_from_everywhere_and_the_last_wins():
    container = {
        "command": ["echo", "$(B)", "$$(B)", "$(NONE)"],
        "resources": {"limits": {"cpu": "1500m"}},
        "envFrom": [{"configMapRef": {"name": "c"}}, {"secretRef": {"name": "x", "optional": 1}}],
        "env": [
            taken("S", secretKeyRef={"name": "s", "key": "k"}),
            taken("I", fieldRef={"fieldPath": "metadata.annotations['a/b']"}),
            taken("CPUS", resourceFieldRef={"resource": "limits.cpu", "divisor": "0"}),
            {"name": "B", "value": "$(A)$(S)"},
        ],
    }
    found = variables(POD, container, OBJECTS)
    assert found == {"A": "1", "B": "1x", "S": "x", "I": "3", "CPUS": "2"}
    assert command_line(container, found) == ["echo", "1x", "$(B)", "$(NONE)"]


def test_a_missing_key_is_named():
    with pytest.raises(MissingError, match="the key Z in ConfigMap c"):
        variables(POD, {"env": [taken("Z", configMapKeyRef={"name": "c", "key": "Z"})]}, OBJECTS)


def test_a_pods_name_becomes_its_address():
    names = PodNames()
    find = lambda *key: POD if key == ("n", "p") else None  # noqa: E731
    names.zones = {"west": Zone("{pod}.{cluster}.{namespace}.example", find)}
    text, unknown = names.resolve("p.west.n.example:1,q.west.n.example,p.example", "default")
    assert text == f"{pod_address(POD)}:1,q.west.n.example,p.example"
    assert unknown == {"q.west.n.example"}
