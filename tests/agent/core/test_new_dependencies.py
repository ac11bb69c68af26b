"""A dependency takes a moment to become usable, and a job isn't refused for that."""

import pytest

from hyperfed import marks
from hyperfed_agent.core.cluster import settling
from hyperfed_agent.core.model import Ref
from hyperfed_agent.core.requests import Reply
from hyperfed_agent.core.resources import QUEUE
from tests.agent.objects import CHECK, CREATE, KEEP, Work, dependency

team = dependency("Queue", "team")
TEAM = Ref.of(team.object)
LAGGING = [
    (team, "can only submit job to queue with state `Open`, queue `team` status is ``;"),
    (team, 'unable to find job queue: queue.scheduling.volcano.sh "team" not found;'),
    (dependency("PriorityClass", "high"), "no PriorityClass with name high was found"),
    (dependency("ServiceAccount", "robot"), "error looking up service account default/robot: no"),
    (dependency("Namespace", "lab"), "error looking up service account lab/default: not found"),
]


def open_queue(bench, ref=TEAM):
    if ref in bench.objects:
        bench.put(bench.objects[ref] | {"status": {"state": "Open"}})


@pytest.mark.parametrize(("intent", "outcome"), [(CHECK, "ACCEPTED"), (CREATE, "PRESENT")])
def test_a_job_waits_for_its_queue_to_open_and_then_goes_at_once(bench, intent, outcome):
    work = Work(needs=[team])
    bench.orders(work.order(intent), dependencies=[team])
    bench.advance(120)
    assert [request.ref for request in bench.sent("create", "dry-run")] == [TEAM]
    assert bench.hub.presence(work) == "DELAYED"
    assert bench.hub.child(work).message == "waiting for Queue team to be Open"
    assert bench.hub.fixtures[TEAM] == ""
    open_queue(bench)
    assert bench.hub.presence(work) == outcome


def test_a_queue_that_the_watch_has_yet_to_show_is_not_taken_for_open(bench):
    work, bench.watching = Work(needs=[team]), False
    bench.orders(work.order(CREATE), dependencies=[team])
    assert list(bench.objects) == [TEAM]


@pytest.mark.parametrize(("needed", "words"), LAGGING)
def test_admission_that_has_not_heard_of_it_yet_is_asked_again(bench, needed, words):
    work = Work(needs=[needed])
    bench.faults["create", "Job"] = Reply(400, message=words)
    bench.orders(work.order(CREATE), dependencies=[needed])
    open_queue(bench)
    assert (bench.hub.presence(work), bench.hub.child(work).message) == ("DELAYED", words)
    bench.faults.clear()
    bench.advance(1)
    assert bench.hub.presence(work) == "PRESENT"


@pytest.mark.parametrize(
    ("words", "seconds"), [(LAGGING[0][1], 2 * settling.SECONDS), ("the image is banned", 0)]
)
def test_a_refusal_that_lasts_or_is_about_something_else_stands(bench, words, seconds):
    work = Work(needs=[team])
    bench.faults["create", "Job"] = Reply(400, message=words)
    bench.orders(work.order(CREATE), dependencies=[team])
    open_queue(bench)
    bench.advance(seconds)
    assert bench.hub.presence(work) == "REJECTED"


def test_a_parent_queue_copied_by_an_earlier_release_goes_while_the_job_runs_on(bench):
    top = dependency("Queue", "top", spec={"guarantee": {"resource": {"cpu": "8"}}})
    work = Work(needs=[team, top])
    assert work.manifest["metadata"]["annotations"][marks.NEEDS] == "Queue/team,Queue/top"
    bench.orders(work.order(CREATE), dependencies=[team, top])
    open_queue(bench)
    open_queue(bench, QUEUE.at("", "top"))
    bench.phase(work, "Running")
    bench.restart()
    bench.orders(Work(needs=[team]).order(KEEP), dependencies=[team], full=True)
    assert set(bench.objects) == {work.ref, TEAM}
