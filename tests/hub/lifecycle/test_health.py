"""Tests when a child is in breach."""

import pytest

from hyperfed.kinds.workload import read_workload
from hyperfed.manifests import check
from hyperfed_hub.model.health import assess
from hyperfed_hub.model.records import Child, Stage
from hyperfed_hub.model.reports import AttemptId, ChildReport, Presence, TaskReport
from tests.hub import builders as b

UNSCHEDULED, UNREADY = "ScheduledReplicasBelowMinAvailable", "InsufficientReadyPods"
PS, WORKERS = b.task(name="ps", replicas=1), b.task(name="w", replicas=4) | {"minAvailable": 3}
LATER = WORKERS | {"dependsOn": {"name": ["ps"]}}
WELL = {"bound": 1}

# The job's fields, the pods of ps and w, and then: started, the reason, the tasks in breach.
CASES = {
    "all pods bound": ({}, WELL, {"bound": 4}, (True, "", ())),
    "a spare pod is pending": ({}, WELL, {"bound": 3, "pending": 1}, (False, "", ())),
    "a spare pod crashes": ({}, WELL, {"bound": 4, "faulty": 1}, (True, "", ())),
    "two pods crash": ({}, WELL, {"bound": 4, "faulty": 2}, (True, UNREADY, ("w",))),
    "two pods have failed": ({}, WELL, {"bound": 2, "failed": 2}, (True, UNREADY, ("w",))),
    "succeeded pods count": ({}, {"succeeded": 1}, {"bound": 1, "succeeded": 3}, (True, "", ())),
    "one task's surplus doesn't cover another": (
        {},
        {},
        {"bound": 4},
        (False, UNSCHEDULED, ("ps",)),
    ),
    "no pods yet": ({}, {}, {}, (False, UNSCHEDULED, ("ps", "w"))),
    "below the tasks' sum only the job's minimum counts": (
        {"minAvailable": 2},
        {},
        {"bound": 2},
        (False, "", ()),
    ),
    "above the tasks' sum the job's minimum counts too": (
        {"minAvailable": 5},
        WELL,
        {"bound": 4, "faulty": 1},
        (True, UNREADY, ()),
    ),
    "a task waits on dependsOn": ({"tasks": [PS, LATER]}, WELL, {}, (True, "", ())),
    "a task is past dependsOn": (
        {"tasks": [PS, LATER]},
        WELL,
        {"pending": 4},
        (False, UNSCHEDULED, ("w",)),
    ),
}


def assessed(fields, ps, workers, phase="Running", elastic=False):
    job = b.vcjob(PS, WORKERS)
    job["spec"] |= fields
    template = read_workload(check(job)[0]).groups[""].template
    child = Child("j", "j", "", 0, 1, Stage.CREATED, "a", template, "", "")
    tasks = TaskReport("ps", **ps), TaskReport("w", **workers)
    report = ChildReport(AttemptId("u", "j", 1), Presence.PRESENT, phase=phase, tasks=tasks)
    return assess(child, report, elastic=elastic)


@pytest.mark.parametrize("case", CASES)
def test_a_child_is_judged_by_its_pods(case):
    *given, expected = CASES[case]
    assert assessed(*given) == expected


def test_an_elastic_child_has_started_with_its_minimum():
    assert assessed({}, WELL, {"bound": 3, "pending": 1}, elastic=True).started


def test_a_job_that_is_ending_is_in_no_breach():
    assert assessed({}, {}, {}, phase="Completing") == (True, "", ())
