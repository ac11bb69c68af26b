"""Tests the status that is rolled up from a workload's children."""

from dataclasses import replace

import pytest

from hyperfed_hub.model.reports import Report
from tests.hub.builders import gang, hyperjob, job, node, part, policy
from tests.hub.world import FakeMember, World

ENDED_AT = "1970-01-01T00:16:40Z"


def test_upstreams_fields():
    world = World(hyperjob(part("x", 2, pods=2), part("y"), part("z", 0), name="job"), a=5)
    world.finish(child="job-x-0")
    status = world.status()
    assert (status["splitCount"], status["observedGeneration"]) == (3, 1)
    done = {"phase": "Completed", "lastTransitionTime": ENDED_AT}
    assert status["replicatedJobsStatus"] == [
        {
            "name": "x",
            "jobStates": {"job-x-0": done, "job-x-1": {"phase": "Running"}},
            "running": 2,
            "succeeded": 2,
        },
        {"name": "y", "jobStates": {"job-y-0": {"phase": "Running"}}, "running": 1},
        {"name": "z"},
    ]
    world.finish()
    assert world.status()["conditions"] == [
        {
            "type": "Completed",
            "status": "True",
            "reason": "AllChildVCJobsCompleted",
            "message": "3 VCJobs completed",
            "lastTransitionTime": ENDED_AT,
        }
    ]


def test_phases_on_the_way_to_running():
    world = World(gang(), a=1)
    seen = [(world.phase(), world.status()["children"][1]["phase"])]
    world.join("b", 0)
    world.members["b"] = FakeMember("b", [node()])
    world.members["b"].binds = False
    for _ in range(4):
        for name in world.members:
            world.exchange(name)
        world.decide()
        seen.append((world.phase(), world.status()["children"][1]["phase"]))
    starting = [("Starting", phase) for phase in ("Checking", "Creating", "Pending")]
    assert list(dict.fromkeys(seen)) == [("Pending", "Waiting"), *starting]
    world.members["b"].binds = True
    world.settle()
    assert world.phase() == "Running"


def test_a_status_stands_until_members_report_again():
    world = World(gang(), a=2)
    before = world.status()
    world.restart()
    assert world.status() == before


def test_a_plain_job_sums_its_copies():
    world = World(
        policy(replicaScheduling={"replicaSchedulingType": "Duplicated"}), job(pods=2), a=2, b=2
    )
    status = world.status()
    assert (status["running"], status["state"]) == (4, {"phase": "Running"})
    world.finish(child="job", phase="Terminated")
    world.finish()
    status = world.status()
    assert (status["succeeded"], status["failed"], status["state"]) == (2, 2, {"phase": "Failed"})


@pytest.mark.parametrize(("children", "longest"), [(2, 4000), (200, 600)])
def test_a_members_message_is_whole_unless_many_children_share_the_record(children, longest):
    world = World(gang(children=children, gpus=0), a=2)
    said = "x" * 3988 + "out of quota"
    _, id_ = world.attempts()[0]
    report = replace(world.state.members["a"].children[id_], phase="Failed", message=said)
    world.state.report("a", Report(children={id_: report}))
    world.decide()
    stored = world.placement().children[id_.child].end.message
    [shown] = [child["message"] for child in world.status()["children"] if "message" in child]
    assert stored == shown
    assert longest - 2 <= len(shown) <= longest
    assert shown.endswith("out of quota")
