"""Each example is placed where its comment says."""

import orjson
import pytest

from tests.e2e import command
from tests.support import ROOT

EXAMPLES = ROOT / "examples"
FLEET = EXAMPLES / "sandbox" / "fleet.yaml"
OTHER_FLEETS = {
    "shared-gpus.yaml": FLEET.with_name("shared-gpus.yaml"),
    "dra.yaml": FLEET.with_name("dra-fleet.yaml"),
}
PLACES = {
    "shared-gpus.yaml": [("sliced", 2), ("sliced", 2), ("hami", 2), ("sliced", 2)],
    "all-reduce.yaml": [("west", 2), ("east", 1)],
    "large-job.yaml": [("west", 16), ("east", 9)],
    "mixed-accelerators.yaml": [("east", 10), ("north", 8), ("north", 2)],
    "cluster-affinity.yaml": [("west", 4), ("west", 4)],
    "pipeline.yaml": [("north", 1), ("west", 16), ("east", 9), ("east", 1), ("north", 1)],
    "team-queue.yaml": [("north", 2)],
    "dra.yaml": [("west", 2)],
    "gpu-total.yaml": [("west", 2)],
    "gpu-types.yaml": [("west", 14)],
    "with-a-service.yaml": [("east", 1), ("east", 1)],
    "sweep.yaml": [("north", 1)] * 4,
    "own-kind.yaml": [("north", 2)],
    "trainjob.yaml": [("north", 3)],
    "tensorflow-gang.yaml": [("north", 4)],
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", [path.name for path in sorted(EXAMPLES.glob("*.yaml"))])
def test_an_example_goes_where_its_comment_says_without_a_warning(name):
    fleet = OTHER_FLEETS.get(name, FLEET)
    done = command.call("plan", "-f", EXAMPLES / name, "--fleet", fleet, "-o", "json")

    assert done.stderr == ""
    children = [
        c for workload in orjson.loads(done.stdout)["workloads"] for c in workload["children"]
    ]
    assert [(child["cluster"], child["pods"]) for child in children] == PLACES[name]
