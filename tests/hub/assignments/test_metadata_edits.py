"""Labels and annotations that an edit removes leave the member's object too."""

import jsonpatch
import pytest

from hyperfed_hub.assignments.manifests import child_patch
from tests.hub import builders as b
from tests.hub import kinds

MAKERS = (
    *(b.job, kinds.tfjob, kinds.pytorchjob, kinds.mpijob, kinds.batch_job, kinds.jobset),
    *(kinds.ray_job, kinds.ray_cluster, kinds.leader_worker_set, kinds.pod_clique_set),
)


def tagged(obj, *keys):
    entries = dict.fromkeys(keys, "x")
    return b.with_metadata(obj, labels=entries, annotations=entries)


def patched(world, live):
    return jsonpatch.apply_patch(live, child_patch(world.placement().children["job"]))


@pytest.mark.parametrize("make", MAKERS)
def test_from_any_earlier_revision_and_without_a_restart(make):
    world = kinds.KindWorld(tagged(make(), "stage", "a.io/team", "back"), a=2)
    first = world.manifest()
    first["metadata"]["labels"]["members-own"] = "x"
    world.apply(tagged(make(), "a.io/team", "brief"))
    second = patched(world, first)
    assert "stage" not in second["metadata"]["labels"] | second["metadata"]["annotations"]
    world.apply(tagged(make(), "back"))
    for live in (first, second):
        metadata, wanted = patched(world, live)["metadata"], world.manifest()["metadata"]
        assert metadata["labels"] == wanted["labels"] | {"members-own": "x"}
        assert metadata["annotations"] == wanted["annotations"]
    assert world.runs() == [("job", 1)]
