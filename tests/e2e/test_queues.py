"""Tests quota, order, preemption and suspension across the fleet."""

import pytest

from tests.e2e.builders import GPU, hyperjob, priority_class, queue
from tests.e2e.member import attempt
from tests.support import until


def test_quota_holds_across_clusters_and_returns_when_a_job_ends(fed):
    first = fed.start(queue("team", 16), hyperjob("first", 2, on="west", queue="team"))
    second = fed.apply(hyperjob("second", 2, on="east", queue="team"))
    third = fed.apply(hyperjob("third", 2, on="north", queue="team"))
    assert [fed.waiting(job, "team").position for job in (second, third)] == [1, 2]
    status = fed.hub.get("queue", "team").status
    assert (status.allocated[GPU], status.pending) == ("16", 2)
    assert "16/16" in fed.cli("get", "queues").stdout
    fed.finish(first)
    fed.running(second)
    assert fed.waiting(third, "team").position == 1
    assert fed.created() == ["west", "east"]


@pytest.mark.long
def test_growth_past_the_quota_waits_while_the_job_runs_on(fed):
    job = fed.start(queue("small", 16), hyperjob("grows", queue="small"))
    pods = fed.pods_running()
    fed.apply(hyperjob("grows", 4, queue="small"))
    fed.waiting(job, "small")
    fed.settle()
    assert fed.pods_running() == fed.pods_ever() == pods
    fed.apply(queue("small", 32))
    fed.running(job, pods=4)
    assert fed.pods_running() > pods


def test_an_urgent_job_preempts_one_gang_and_only_when_there_is_no_room(fed):
    fed.apply(priority_class("urgent", 1000))
    sizes = {"west": 16, "east": 12, "north": 7}
    low = {name: fed.start(hyperjob(name, pods, on=name)) for name, pods in sizes.items()}
    before = fed.pods_running()
    fed.start(hyperjob("fits", priorityClassName="urgent"))
    assert fed.pods_running() > before

    urgent = fed.apply(hyperjob("urgent", priorityClassName="urgent"))
    assert fed.running(urgent) == {"urgent-g-0": "north"}
    assert before - fed.pods_running() == fed.pods_ever("north-g-0")
    assert "Preempted" in [event.reason for event in fed.status(low["north"]).events]
    fed.waiting(low["north"])
    fed.finish(urgent)
    fed.running(low["north"])
    assert [attempt(copy) for _, copy in fed.jobs_ever("north-g-0")] == [1, 2]


def test_suspending_frees_the_gpus_and_resuming_runs_only_what_had_not_finished(fed):
    job = fed.start(hyperjob("paused", 2, children=2, on="north"))
    fed["north"].end("paused-g-0")
    fed.child(job, "paused-g-0", "Completed")
    fed.cli("suspend", "hj/paused")
    fed.reaches(job, "Suspended")
    until(lambda: not fed.holders("Job", "paused-g-1") and fed.free("north") == 64)
    fed.cli("resume", "hj/paused")
    until(lambda: len(fed.pods_running()) == 2)
    assert fed.child(job, "paused-g-1", "Running").attempt == 2
    fed.end(job)
    fed.reaches(job, "Completed")
    assert [len(fed.created(f"paused-g-{index}")) for index in (0, 1)] == [1, 2]
