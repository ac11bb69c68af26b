"""Tests HyperJobs and VCJobs, read as groups of children."""

import pytest

from hyperfed.kinds.workload import read_workload
from hyperfed.manifests import check, load
from tests.sdk.manifests.builders import GPU, group, hyperjob, task, vcjob, with_metadata
from tests.support import reference_files


def only_group(obj):
    [own] = read_workload(check(obj)[0]).groups.values()
    return own


def test_a_static_split():
    tasks = task("master", 1), task(replicas=7)
    own = only_group(hyperjob(group(*tasks, replicas=3, splitPolicy={"mode": "static"})))
    children = [own.variant(index, share) for index, share in enumerate(own.shares)]
    assert [child.requests[GPU] for child in children] == [4000, 2000, 2000]
    assert children[1] is children[2]
    assert (own.object_name(2), own.open) == ("demo-trainer-2", False)


def test_a_plain_job_keeps_its_name_and_passes_on_only_foreign_annotations():
    notes = {"hyperfed.io/elastic": "true", "owner": "me"}
    own = only_group(with_metadata(vcjob(ttlSecondsAfterFinished=5), annotations=notes))
    assert [(own.object_name(n), own.key(n)) for n in (0, 1)] == [
        ("demo", "demo"),
        ("demo", "demo/1"),
    ]
    assert own.template.manifest["metadata"]["annotations"] == {"owner": "me"}
    assert (own.ttl, "ttlSecondsAfterFinished" in own.template.spec) == (5, False)


def test_writing_a_default_out_changes_no_digest():
    assert (
        only_group(vcjob(queue="default", minAvailable=2)).template == only_group(vcjob()).template
    )
    assert only_group(vcjob(queue="other")).template != only_group(vcjob()).template


@pytest.mark.parametrize(
    "path", [*reference_files("manifests/vcjob/*"), *reference_files("manifests/hyperjob/*")]
)
def test_every_child_of_upstreams_examples_is_a_valid_job(path):
    objects = [d.object for d in load([path]).documents if d.object["kind"] in ("Job", "HyperJob")]
    assert objects
    for obj in objects:
        named = with_metadata(obj, name=obj["metadata"].get("name", "generated"))
        for own in read_workload(named).groups.values():
            child = with_metadata(own.template.manifest, name=own.object_name(0))
            assert check(child)[0]["spec"] == child["spec"]
