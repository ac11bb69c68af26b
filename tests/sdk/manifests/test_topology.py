"""Tests the checks of topology constraints, and how each kind numbers its pods for slices."""

import pytest

from hyperfed.errors import InvalidError
from hyperfed.fleet import load_fleet
from hyperfed.kinds.workload import read_workload
from hyperfed.manifests import check
from tests.hub import kinds
from tests.hub.racks import KUEUE, with_notes
from tests.sdk.manifests.builders import fault, task, vcjob, warnings, with_metadata


@pytest.mark.parametrize(
    ("notes", "message"),
    [
        ({"required_topology": "a", "preferred_topology": "b"}, "can't stand beside"),
        ({"required_topology": "a rack"}, "must be the key of a node label"),
        ({"slice_required_topology": "a"}, f"needs {KUEUE}slice-size"),
        ({"slice_size": 2}, f"needs {KUEUE}slice-required-topology"),
        ({"slice_required_topology": "a", "slice_size": "0"}, "'0' is not a positive number"),
        ({"group_name": "g"}, "needs a required or a preferred topology"),
        ({"slice_required_topology_constraints": "[]"}, "isn't supported"),
    ],
)
def test_faulty_annotations_are_refused(notes, message):
    assert message in fault(vcjob(with_notes(task(), **notes)))


def test_a_constraint_without_effect_gets_a_warning():
    misplaced = with_metadata(vcjob(), annotations={f"{KUEUE}required-topology": "rack"})
    assert "put it on a pod template" in warnings(misplaced)[0]
    assert "names no tier" in warnings(vcjob(networkTopology={"mode": "hard"}))[0]


COMPLETION = "batch.kubernetes.io/job-completion-index"
LWS = "leaderworkerset.sigs.k8s.io/"


@pytest.mark.parametrize(
    ("job", "labels", "index"),
    [
        (kinds.batch_job(completions=2, completionMode="Indexed"), {COMPLETION: "1"}, 1),
        (kinds.batch_job(completions=9, completionMode="Indexed"), {COMPLETION: "1"}, None),
        (kinds.jobset(), {COMPLETION: "1", "jobset.sigs.k8s.io/job-index": "1"}, 3),
        (kinds.pytorchjob(), {"training.kubeflow.org/replica-index": "1"}, 1),
        (kinds.pytorchjob(), {"training.kubeflow.org/replica-index": "x"}, None),
        (kinds.leader_worker_set(), {f"{LWS}group-index": "1", f"{LWS}worker-index": "1"}, 2),
    ],
)
def test_a_pod_s_labels_give_its_position(job, labels, index):
    parts = read_workload(check(job)[0]).groups[""].template.job.parts
    assert parts[-1].pod_index.of(labels) == index


def test_a_fleet_file_s_topology_needs_nodes_with_its_labels(tmp_path):
    nodes = "[{resources: {cpu: 1}, labels: {rack: r1}}]"
    (tmp_path / "f").write_text(f"clusters: [{{name: a, topology: [rak], nodes: {nodes}}}]")
    with pytest.raises(InvalidError, match=r"no node with the label 'rak'.*did you mean rack"):
        load_fleet(tmp_path / "f")
