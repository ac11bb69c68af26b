"""Tests that logs outlast their pods, with real agents and the members' real pod-log API."""

from collections import Counter

import pytest

from hyperfed.logs import SAVED_LINES
from hyperfed_sandbox.standin.node.kubelet import STOP_SECONDS
from hyperfed_sandbox.standin.node.output import OUTPUT, OUTPUT_TIMES
from tests.e2e.builders import hyperjob, tuned, vcjob
from tests.e2e.test_flows import finish, flow, running, step, template
from tests.e2e.test_logs import DONE, STARTED, Follower, texts
from tests.support import until

STOPPED = "main exited with code 143"


def notes(fed, job, **options):
    return [batch.note for batch in fed.hub.log_batches(job, **options) if batch.note]


def gone(fed):
    until(lambda: not any(member.list("Pod") for member in fed.members.values()))


def test_a_withdrawn_attempt_keeps_what_it_printed_in_its_grace_period(fed):
    job = fed.start(hyperjob("llm", on="west", marks={STOP_SECONDS: "600", OUTPUT: "step 1"}))
    follower = Follower(fed, job)
    follower.sees("step 1")
    fed.hub.suspend(job)
    until(lambda: [pod.status for pod in fed.hub.pods(job).items] == ["Terminating"])
    assert texts(fed, job) == [STARTED, "step 1"]
    fed["west"].annotate_pods("llm-g-0", {OUTPUT: "checkpoint saved", STOP_SECONDS: "0"})
    gone(fed)
    first = [STARTED, "step 1", "checkpoint saved", STOPPED]
    assert texts(fed, job) == texts(fed, job, task="worker", child="g", since=600) == first
    assert texts(fed, job, pod="llm-g-0-worker-0", tail=2) == first[2:]
    assert notes(fed, job) == []

    fed.hub.resume(job)
    fed.running(job)
    assert (texts(fed, job, attempt=1), texts(fed, job)) == (first, first[:2])
    assert notes(fed, job, attempt=7) == ["no log is saved for this choice of hyperjob/llm"]
    fed["west"].annotate_pods("llm-g-0", {STOP_SECONDS: "0"})
    fed.finish(job)
    assert follower.end() == [*first, STARTED, "step 1", DONE]
    files = list(fed.box.folder.glob(f"**/bundles/logs/{job.metadata.uid}/*"))
    assert files
    assert not any(b"step 1" in file.read_bytes() for file in files)


@pytest.mark.variant
def test_a_job_whose_pods_go_at_once_is_read_once_and_says_what_was_cut(fed):
    marks = {OUTPUT: "loss", OUTPUT_TIMES: str(SAVED_LINES + 5)}
    job = fed.apply(vcjob("brief", seconds=0, marks=marks, ttlSecondsAfterFinished=0))
    fed.reaches(job, "Completed")
    gone(fed)
    late = Follower(fed, job)
    assert late.end() == [*["loss"] * (SAVED_LINES - 1), DONE]
    assert late.notes == [
        "pod brief-worker-0: earlier lines were cut; the hub saved the last 10,000"
    ]
    assert (texts(fed, job, tail=1), notes(fed, job, tail=1)) == ([DONE], [])


@pytest.mark.long
def test_each_line_of_short_tasks_comes_once_however_late_the_follower(fed):
    job = fed.apply(tuned(hyperjob("sweep", seconds=0, each=1), array="0-11"))
    early = Follower(fed, job)
    fed.reaches(job, "Completed")
    during = Follower(fed, job)
    gone(fed)
    for follower in (early, during, Follower(fed, job)):
        follower.end()
        lines = Counter((line.source.index, line.text) for line in follower.lines)
        assert lines == {(index, text): 1 for index in range(12) for text in (STARTED, DONE)}
    assert texts(fed, "hj/sweep_3") == texts(fed, job, index=3) == [STARTED, DONE]


@pytest.mark.long
def test_logs_outlast_a_drain_a_hub_that_was_away_and_the_cluster(fed):
    job = fed.start(vcjob("moved"))
    [old] = fed.running(job).values()
    fed.hub.evict_cluster(old)
    until(lambda: fed.status(job).children[0].attempt == 2)
    [new] = fed.running(job).values()
    fed.box.kill("hub")
    fed[new].end("moved")
    until(lambda: fed[new].phase("moved") == "Completed")
    fed.revive()
    fed.reaches(job, "Completed")
    assert texts(fed, job, attempt=1) == [STARTED, STOPPED]
    until(lambda: len(list(fed.box.folder.glob(f"**/logs/{job.metadata.uid}/*"))) == 2)
    fed.hub.remove_cluster(new)
    try:
        assert texts(fed, job) == Follower(fed, job).end() == [STARTED, DONE]
    finally:
        fed.rejoin(new)


@pytest.mark.long
def test_the_steps_of_a_flow_are_read_after_their_jobs_are_deleted(fed):
    manifest = flow(step("a"), step("b", "a"))
    manifest["spec"]["jobRetainPolicy"] = "delete"
    job = fed.apply(template("t"), manifest)
    for name in ("f-a", "f-b"):
        running(fed, name)
        finish(fed, name)
    gone(fed)
    lines = [(line.source.step, line.text) for line in fed.hub.logs(job)]
    assert lines == [("a", STARTED), ("a", DONE), ("b", STARTED), ("b", DONE)]
    assert texts(fed, job, step="b", tail=1) == [DONE]
