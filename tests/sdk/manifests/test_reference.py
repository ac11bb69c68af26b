"""Tests manifests written for Volcano and Karmada, as their projects publish them."""

import pytest

from hyperfed.manifests import check, load
from tests.sdk.manifests.builders import load_faults
from tests.support import MISSPELT, needs_reference, reference_files

CAUSES = {
    "hyperjob--site-draft": "did you mean apiVersion: training.volcano.sh/v1alpha1",
    "hyperjob--topology-design": ":1: invalid YAML",
    "hyperjob--volcano-design": "needs a domain prefix",
    "duplicatedPolicyEvent": "'PodFailed' is used twice",
    "duplicatedTaskName": "'task-1' is used twice",
    "minAvailable": "5 is more than the 4 pods",
    "policy--": "spec.resourceSelectors: is required",
}


def files(pattern):
    kinds = ("hyperjob", "vcjob", "policy")
    return [file for kind in kinds for file in reference_files(pattern.format(kind))]


@pytest.mark.parametrize("path", files("manifests/{}/*.yaml"))
def test_accepted_and_stable(path):
    objects = load([path]).objects
    assert [check(obj)[0] for obj in objects] == objects


@pytest.mark.parametrize("path", files("manifests/refused/{}--*.yaml"))
def test_refused_with_its_cause(path):
    [cause] = [cause for name, cause in CAUSES.items() if name in path.name]
    assert cause in str(load_faults(path)[0])


@needs_reference
def test_a_misspelt_field_is_refused_with_its_line():
    fault = str(load_faults(MISSPELT)[0])
    assert ":16: " in fault
    assert fault.endswith("priorityClass: is not a field (did you mean priorityClassName?)")
