"""Tests progress, scheduling gates and volume claims, in virtual time."""

import orjson
import pytest

from hyperfed import marks
from hyperfed.kinds.batch.progress import Progress, resuming
from hyperfed.v1 import member_pb2 as pb
from hyperfed_agent.core.core import REMEMBER_GONE_SECONDS, REMEMBER_SECONDS
from hyperfed_agent.core.model import Attempt
from hyperfed_agent.core.requests import Reply
from hyperfed_agent.core.resources import CLAIM, POD
from hyperfed_agent.core.state.index import WATCHED
from tests.agent import bench as benches
from tests.agent.core.test_kinds import put_pod, set_condition
from tests.agent.objects import (
    BATCH_JOB,
    CHECK,
    CREATE,
    KEEP,
    REMOVE,
    Work,
    batch_job,
    dependency,
    marked,
    tfjob,
)

DATA = CLAIM.at("default", "j-pvc-1")


@pytest.fixture
def jobs(bench, monkeypatch):
    monkeypatch.setattr(benches, "JOBS", (*benches.JOBS, BATCH_JOB))
    bench.core.kind_changed(BATCH_JOB, WATCHED)
    return bench


def add_pod(bench, work, name, phase, part="main", notes=(), gates=(), **metadata):
    pod = work.template(part)
    pod["metadata"] |= {"namespace": "default", "name": name, **metadata}
    pod["metadata"]["annotations"].update(notes)
    pod["spec"]["schedulingGates"] = [{"name": gate} for gate in gates]
    bench.put({"apiVersion": "v1", "kind": "Pod", "status": {"phase": phase}} | pod)
    return POD.at("default", name)


def set_status(bench, work, **status):
    bench.put(bench.objects[work.ref] | {"status": status})


def done(bench, work):
    progress = bench.hub.child(work).progress
    return progress.succeeded, progress.completed_indexes


def test_the_last_report_has_what_succeeded_before_the_deletion_and_nothing_after(jobs):
    work = batch_job()
    jobs.orders(work.order(CREATE))
    set_status(jobs, work, succeeded=1, completedIndexes="0")
    assert done(jobs, work) == (1, "0")
    index = "batch.kubernetes.io/job-completion-index"
    uncounted = add_pod(jobs, work, "j-2", "Succeeded", notes={index: "2"})
    jobs.stalled.add("delete")
    jobs.orders(work.order(REMOVE))
    jobs.change(work.ref, deletionTimestamp="2030-01-01T00:00:00Z")
    # This pod was told to stop, and exited with 0.
    set_status(jobs, work, succeeded=3, completedIndexes="0-2")
    jobs.stalled.clear()
    jobs.delete(uncounted)
    jobs.restart()
    jobs.orders(work.order(REMOVE), full=True)
    assert (jobs.hub.presence(work), done(jobs, work)) == ("GONE", (2, "0,2"))


def test_a_job_that_someone_deletes_still_says_what_it_finished(jobs):
    work = batch_job()
    jobs.orders(work.order(CREATE))
    set_status(jobs, work, succeeded=1)
    jobs.delete(work.ref)
    assert (jobs.hub.presence(work), done(jobs, work)) == ("DELETED", (1, ""))


def test_a_job_gets_no_pods_while_it_cannot_be_told_what_is_finished(jobs):
    work = batch_job()
    work.manifest = resuming(work.manifest, Progress(1, "1"))
    jobs.faults["patch"] = Reply(403, message="no right to jobs/status")
    jobs.orders(work.order(CREATE))
    jobs.orders(work.edit(1, "/spec/parallelism", 2))
    jobs.advance(60)
    assert {request.subresource for request in jobs.sent("patch")} == {"status"}
    assert "no right to jobs/status" in jobs.hub.child(work).message


def test_gates_are_lifted_up_to_the_limit_although_the_watch_lags(bench):
    work = tfjob()
    bench.orders(work.order(CREATE, pod_limits={"worker": 2}))
    bench.faults["patch", "Pod"] = Reply(200)
    add_pod(bench, work, "free", "Running", "worker")
    for name in "abc":
        add_pod(bench, work, name, "Pending", "worker", gates=["theirs", marks.QUOTA_GATE])

    def lifted():
        return [
            (r.ref.name, r.operations[-1]["path"]) for r in bench.sent("patch") if r.ref.type == POD
        ]

    assert lifted() == [("a", "/spec/schedulingGates/1")]
    assert max(task.gated for task in bench.hub.child(work).tasks) == 3
    bench.orders(work.order(KEEP, pod_limits={"worker": 3}))
    assert [name for name, _ in lifted()] == ["a", "b"]


@pytest.mark.parametrize(
    "policy", [{"runPolicy": {"cleanPodPolicy": "None"}}, {"cleanPodPolicy": "None"}]
)
def test_pods_that_the_job_asks_to_keep_run_on_with_what_they_need(bench, policy):
    work, settings = tfjob(), dependency("ConfigMap", "settings")
    work.manifest["spec"] |= policy
    work.needs = [settings.object]
    work.manifest["metadata"]["annotations"][marks.NEEDS] = "ConfigMap/settings"
    bench.orders(work.order(CREATE), dependencies=[settings])
    server = put_pod(bench, work, "ps")
    set_condition(bench, work, "Succeeded")
    bench.orders(work.order(KEEP), withdrawn_dependencies=[settings.object])
    bench.advance(600)
    assert {ref.kind for ref in bench.objects} == {"TFJob", "Pod", "ConfigMap"}
    report = bench.hub.child(work)
    assert (report.phase, sum(task.running for task in report.tasks)) == ("Completed", 1)
    bench.delete(server)
    assert set(bench.objects) == {work.ref}


def with_claim(work, intent):
    claim = marked(DATA, {marks.WORKLOAD_UID: work.key.workload_uid})
    return work.order(intent, volume_claims=[orjson.dumps(claim)])


def tombstone(work):
    key = Attempt(work.key.workload_uid, f"claim/{DATA.name}", 0)
    return pb.Assignment(id=key.to_proto(), object=DATA.to_proto(), intent=REMOVE)


def test_a_claim_outlasts_attempts_and_goes_on_its_own_tombstone(bench):
    first, second = Work(), Work(attempt=2)
    bench.orders(with_claim(first, CHECK))
    assert (bench.hub.presence(first), bench.objects) == ("ACCEPTED", {})
    bench.orders(with_claim(first, CREATE))
    made = bench.objects[DATA]
    bench.orders(first.order(REMOVE))
    bench.restart()
    bench.orders(full=True)
    bench.advance(3600)
    bench.orders(with_claim(second, CREATE))
    assert (bench.hub.presence(second), bench.objects[DATA]) == ("PRESENT", made)
    bench.orders(second.order(REMOVE))
    bench.orders(stone := tombstone(second))
    assert bench.objects == {}
    assert bench.hub.children[Attempt.of(stone.id)].presence == pb.PRESENCE_GONE


@pytest.mark.parametrize("restarted", [False, True])
def test_a_claim_that_was_made_again_goes_on_its_second_tombstone(bench, restarted):
    """As when a child's TTL passes, and its HyperJob then shrinks and grows again."""
    for attempt in (1, 2):
        work = Work(attempt=attempt)
        bench.orders(with_claim(work, CREATE))
        if restarted:
            bench.restart()
            bench.orders(work.order(KEEP), full=True)
        assert DATA in bench.objects
        bench.orders(work.order(REMOVE))
        bench.orders(stone := tombstone(work))
        assert bench.objects == {}
        assert bench.hub.children[Attempt.of(stone.id)].presence == pb.PRESENCE_GONE
        bench.orders(withdrawn=[stone.id, work.key.to_proto()])


def test_a_tombstone_that_is_only_repeated_spares_the_claim_of_a_later_attempt(bench):
    work = Work(attempt=2)
    bench.orders(tombstone(work))
    bench.orders(with_claim(work, CREATE))
    bench.restart()
    bench.orders(tombstone(work), work.order(KEEP), full=True)
    assert DATA in bench.objects


def made_again(bench):
    """Deletes a claim by its tombstone, and starts a later attempt, which has a new one."""
    first, second = Work(), Work(attempt=2)
    bench.orders(with_claim(first, CREATE))
    bench.orders(first.order(REMOVE))
    bench.orders(stone := tombstone(first))
    bench.orders(withdrawn=[stone.id, first.key.to_proto()])
    assert bench.objects == {}
    bench.orders(with_claim(second, CREATE))
    return second


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("known", [False, True])
@pytest.mark.parametrize("later", [0, 2 * REMEMBER_GONE_SECONDS])
def test_a_replayed_tombstone_spares_the_claim_of_a_present_job(bench, full, known, later):
    """A lagging replica or a restored hub replays it, and may not know of the later attempt."""
    work = made_again(bench)
    made = bench.objects[DATA]
    bench.advance(later)
    bench.orders(withdrawn=[work.key.to_proto()])
    bench.orders(stone := tombstone(work), *[work.order(KEEP)] * known, full=full)
    assert bench.hub.children[Attempt.of(stone.id)].presence == pb.PRESENCE_GONE
    # Nor does it take effect later, when the job restarts.
    bench.orders(work.order(REMOVE))
    bench.advance(600)
    assert bench.objects == {DATA: made}


def test_a_tombstone_spares_the_claim_of_an_attempt_that_is_yet_to_be_created(bench):
    work = made_again(bench)
    bench.orders(work.order(REMOVE))
    bench.orders(with_claim(Work(attempt=3), CHECK), tombstone(work))
    assert set(bench.objects) == {DATA}


def test_a_tombstone_that_a_new_stream_replays_spares_the_claim_between_two_attempts(bench):
    work = made_again(bench)
    bench.orders(work.order(REMOVE))
    bench.orders(tombstone(work), full=True)
    assert set(bench.objects) == {DATA}


def test_a_claim_goes_although_another_child_of_its_workload_runs(bench):
    work, sibling = Work(), Work("j-pvc")
    sibling.key = sibling.key._replace(workload_uid=work.key.workload_uid)
    sibling.manifest["metadata"]["annotations"][marks.WORKLOAD_UID] = work.key.workload_uid
    bench.orders(with_claim(work, CREATE), sibling.order(CREATE))
    bench.orders(work.order(REMOVE))
    bench.orders(tombstone(work))
    assert set(bench.objects) == {sibling.ref}


def test_a_job_does_not_start_on_a_claim_whose_deletion_is_on_its_way(bench):
    work = made_again(bench)
    bench.orders(work.order(REMOVE))
    doomed, bench.stalled = bench.objects[DATA], {"delete"}
    bench.orders(tombstone(work))
    bench.orders(with_claim(third := Work(attempt=3), CREATE))
    assert third.ref not in bench.objects
    bench.stalled = set()
    bench.advance(5)
    assert bench.hub.presence(third) == "PRESENT"
    assert bench.objects[DATA] != doomed


def test_a_claim_of_someone_else_is_neither_used_nor_deleted(bench):
    work = Work()
    bench.put(marked(DATA, {marks.WORKLOAD_UID: "another"}))
    bench.orders(with_claim(work, CREATE))
    assert bench.hub.presence(work) == "NAME_TAKEN"
    bench.orders(tombstone(work))
    assert set(bench.objects) == {DATA}


def test_a_job_gets_its_least_pods_from_a_hub_that_does_not_know_of_its_gate(bench):
    work = tfjob()
    bench.orders(work.order(CREATE, pod_limits={"worker": 1}))
    bench.faults["patch", "Pod"] = Reply(200)
    bench.orders(work.order(KEEP))
    for name in "ab":
        add_pod(bench, work, name, "Pending", "worker", gates=[marks.QUOTA_GATE])
    assert [r.ref.name for r in bench.sent("patch") if r.ref.type == POD] == ["a"]


def take_over(bench, fenced=()):
    """As an agent with a new state folder does."""
    shared, bench.journal = bench.journal, {}
    bench.restart(fenced=fenced, shared=shared)


def test_a_new_leader_knows_what_a_fenced_job_had_finished(jobs):
    work = batch_job()
    jobs.beat()
    jobs.orders(work.order(CREATE, fence_seconds=30))
    set_status(jobs, work, succeeded=1, completedIndexes="0")
    jobs.stalled.add("delete")
    jobs.advance(31)
    assert jobs.sent("delete")
    del jobs.objects[work.ref]  # The deletion takes effect as the agent's pod is lost.
    take_over(jobs, jobs.core.fenced)
    jobs.stalled.clear()
    jobs.orders(work.order(REMOVE), full=True)
    jobs.advance(10)
    assert (jobs.hub.presence(work), done(jobs, work)) == ("GONE", (1, "0"))


def test_a_new_leader_removes_the_pod_group_of_a_job_that_was_never_created(bench):
    work = tfjob()
    bench.faults["create", "TFJob"] = Reply(500, message="the webhook is down")
    bench.orders(work.order(CREATE))
    assert set(bench.objects) == {work.group}
    take_over(bench)
    bench.orders(work.order(REMOVE), full=True)
    bench.advance(60)
    assert (bench.hub.presence(work), bench.objects) == ("GONE", {})


def test_a_refusal_is_forgotten_in_time_although_leaders_change(bench):
    work = Work()
    bench.faults["create"] = Reply(403, message="no")
    bench.orders(work.order(CREATE))
    bench.orders(full=True)
    bench.advance(REMEMBER_SECONDS - 10)
    assert work.key in bench.journal
    take_over(bench)
    bench.orders(full=True)
    bench.advance(10)
    assert bench.journal == {}
