"""Tests when the agent's chart grants exec. tests/e2e/test_workdir.py tries its policy."""

import pytest
import yaml

from hyperfed.bundles import delivery
from tests.deploy.releases import CHARTS, run


@pytest.mark.parametrize(
    ("version", "values", "granted", "limited"),
    [
        ("1.30.0-eks-1", {}, True, True),
        ("1.29.9", {}, False, False),
        ("1.29.9", {"workdirAccess": "Unrestricted"}, True, False),
        ("1.34.0", {"workdirAccess": "None"}, False, False),
    ],
)
def test_by_default_the_agent_gets_exec_only_with_the_policy(version, values, granted, limited):
    words = ("template", "agent", CHARTS / "agent", "--kube-version", version, "-f-")
    text = run("helm", *words, given=values | {"hubs": ["hub.example.com:7443"]})
    objects = {obj["kind"]: obj for obj in yaml.safe_load_all(text) if obj}
    assert ("resources: [pods/exec]\n    verbs:" in text) == granted
    assert ("ValidatingAdmissionPolicyBinding" in objects) == limited
    assert (f"object.container == '{delivery.NAME}'" in text) == limited
