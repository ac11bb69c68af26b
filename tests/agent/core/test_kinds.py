"""Tests what the core does for kinds other than Volcano's Job, in virtual time."""

import pytest

from hyperfed import marks
from hyperfed.errors import ConfigError
from hyperfed.kinds.phases import State
from hyperfed_agent.core.kinds import generic
from hyperfed_agent.core.kinds.kinds import read_job
from hyperfed_agent.core.model import delayed, rejected
from hyperfed_agent.core.requests import Reply
from hyperfed_agent.core.resources import POD, POD_GROUP, POD_GROUPS
from hyperfed_agent.core.state.index import LISTING, WATCHED
from hyperfed_agent.watch.gangs import GangChoice
from tests.agent.bench import UNREACHABLE
from tests.agent.objects import (
    BATCH_JOB,
    CHECK,
    CLUSTER,
    CREATE,
    KEEP,
    REMOVE,
    TFJOB,
    Work,
    marked,
    tfjob,
)

FORBIDDEN = Reply(403, reason="Forbidden", message="not allowed")


def put_pod(bench, work, part, phase="Running", parent=None):
    pod = work.template(part)
    owner = {"apiVersion": TFJOB.api_version, "kind": TFJOB.kind, "name": work.ref.name}
    owner |= {"uid": parent or bench.objects[work.ref]["metadata"]["uid"], "controller": True}
    ref = POD.at("default", f"{work.ref.name}-{part}-0")
    pod["metadata"] |= {"namespace": "default", "name": ref.name, "ownerReferences": [owner]}
    pod["spec"]["nodeName"] = "n1"
    bench.put({"apiVersion": "v1", "kind": "Pod", "status": {"phase": phase}} | pod)
    return ref


def set_condition(bench, work, name, **more):
    condition = {"type": name, "status": "True", "lastTransitionTime": "2030-01-01T00:00:00Z"}
    bench.put(bench.objects[work.ref] | {"status": {"conditions": [condition | more]}})


def see(bench, watch_state):
    bench.core.kind_changed(TFJOB, watch_state)
    bench.settle()


def test_a_vcjob_goes_only_after_its_pods_as_other_kinds_do(bench):
    """Otherwise Volcano's controller may ignore the next job of its name."""
    work = Work()
    bench.orders(work.order(CREATE))
    bench.orders(work.order(REMOVE))
    assert [(r.ref, r.propagation) for r in bench.sent("delete")] == [(work.ref, "Foreground")]


@pytest.mark.parametrize("group", POD_GROUPS)
def test_the_group_comes_before_its_job_and_goes_after_it(bench, group):
    work = tfjob(group=group)
    bench.orders(work.order(CHECK))
    assert (bench.hub.presence(work), bench.objects) == ("ACCEPTED", {})
    bench.orders(work.order(CREATE))
    assert [request.ref for request in bench.sent("create")] == [work.group, work.ref]
    bench.orders(work.order(REMOVE))
    deletions = [(request.ref, request.propagation) for request in bench.sent("delete")]
    assert deletions == [(work.ref, "Foreground"), (work.group, "Background")]
    assert (bench.hub.presence(work), bench.objects) == ("GONE", {})


def test_someone_elses_group_is_left_alone(bench):
    work = tfjob()
    metadata = {"name": "j", "namespace": "default"}
    bench.put(marked(work.group, {}) | {"metadata": metadata})
    bench.orders(work.order(CREATE))
    assert bench.hub.presence(work) == "NAME_TAKEN"
    bench.orders(work.order(REMOVE))
    assert (bench.hub.presence(work), list(bench.objects)) == ("GONE", [work.group])


def test_the_group_of_a_forgotten_attempt_is_replaced(bench):
    work = tfjob(attempt=2)
    notes = tfjob().manifest["metadata"]["annotations"]
    bench.put(marked(work.group, notes))
    bench.orders(work.order(CREATE))
    assert bench.hub.presence(work) == "PRESENT"
    assert bench.objects[work.group]["metadata"]["annotations"][marks.ATTEMPT] == "2"


def test_a_refused_job_leaves_no_group(bench):
    work = tfjob()
    bench.faults["create", "TFJob"] = FORBIDDEN
    bench.orders(work.order(CREATE))
    assert (bench.hub.presence(work), bench.objects) == ("REJECTED", {})


def test_no_job_is_made_without_its_group(bench):
    work = tfjob()
    bench.faults["create", "PodGroup"] = FORBIDDEN
    bench.orders(work.order(CREATE))
    assert (bench.hub.presence(work), bench.objects) == ("REJECTED", {})
    assert "PodGroup" in bench.hub.child(work).message


def test_a_group_made_just_before_a_crash_is_still_removed(bench):
    work = tfjob()
    bench.lossy.add("create")
    bench.orders(work.order(CREATE))
    assert list(bench.objects) == [work.group]
    bench.restart()
    bench.orders(work.order(REMOVE), full=True)
    assert (bench.hub.presence(work), bench.objects) == ("GONE", {})


def test_a_tombstone_waits_for_the_group(bench):
    work = tfjob()
    bench.orders(work.order(CREATE))
    bench.faults["delete", "PodGroup"] = UNREACHABLE
    bench.orders(work.order(REMOVE))
    assert bench.hub.child(work).reason == "RemovalFailed"
    bench.faults.clear()
    bench.advance(5)
    assert (bench.hub.presence(work), bench.objects) == ("GONE", {})


@pytest.mark.parametrize(
    "text", [b"[", b"[]", b'{"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "j"}}']
)
def test_only_a_pod_group_may_be_sent_with_a_job(bench, text):
    work = tfjob()
    bench.orders(work.order(CREATE, companions=[text]))
    assert (bench.hub.child(work).reason, bench.objects) == ("BadManifest", {})


def test_pods_that_outlive_the_job_are_deleted_and_ended_ones_kept(bench):
    work = tfjob()
    bench.orders(work.order(CREATE))
    worker, server = put_pod(bench, work, "worker", "Succeeded"), put_pod(bench, work, "ps")
    indirect = put_pod(bench, work, "other", parent="a-stateful-set")
    bench.advance(60)
    set_condition(bench, work, "Succeeded")
    bench.advance(2)
    assert server in bench.objects
    bench.advance(2)
    assert set(bench.objects) == {work.ref, worker, indirect}
    assert bench.hub.child(work).phase == "Completed"


def test_a_tombstone_waits_for_pods_that_the_job_owns_only_through_others(bench):
    work = tfjob()
    bench.orders(work.order(CREATE))
    pod = put_pod(bench, work, "worker", parent="a-stateful-set")
    bench.orders(work.order(REMOVE))
    assert bench.hub.child(work).reason == "PodsRemain"
    bench.delete(pod)
    assert bench.hub.presence(work) == "GONE"


@pytest.mark.parametrize("watch_state", [LISTING, delayed("Unwatched", "no answer")])
def test_nothing_is_created_unwatched(bench, watch_state):
    work = tfjob()
    see(bench, watch_state)
    bench.orders(work.order(CREATE))
    bench.advance(60)
    assert bench.objects == {}
    see(bench, WATCHED)
    assert bench.hub.presence(work) == "PRESENT"


def test_a_job_that_can_no_longer_be_watched_is_not_given_up(bench):
    work = tfjob()
    bench.orders(work.order(CREATE))
    bench.orders(work.order(KEEP))
    set_condition(bench, work, "Running")
    see(bench, rejected("Forbidden", "no rights"))
    bench.advance(60)
    assert (bench.hub.presence(work), bench.hub.child(work).reason) == ("PRESENT", "Forbidden")
    see(bench, WATCHED)
    assert bench.hub.child(work).reason == ""


def test_a_misshapen_status_is_named_and_keeps_the_last_phase(bench):
    work = tfjob()
    bench.orders(work.order(CREATE))
    set_condition(bench, work, "Running")
    bench.put(bench.objects[work.ref] | {"status": {"conditions": [7]}})
    report = bench.hub.child(work)
    assert (report.phase, report.reason) == ("Running", "Unreadable")


def test_gang_schedulers_come_in_order_of_preference():
    def names(choice, served=POD_GROUPS):
        return [(each.api_version, each.scheduler_name) for each in choice.among(served)]

    assert [group for group, _ in names(GangChoice())] == [g.api_version for g in POD_GROUPS]
    chosen = GangChoice("scheduler-plugins", "default-scheduler")
    assert names(chosen) == [("scheduling.x-k8s.io/v1alpha1", "default-scheduler")]
    assert names(chosen, [POD_GROUP]) == names(GangChoice("none")) == []


@pytest.mark.parametrize(
    ("flags", "message"),
    [(("vulcano", None), "no gang scheduler 'vulcano'"), ((None, "x"), "needs a --gang-scheduler")],
)
def test_bad_gang_flags_are_named(flags, message):
    with pytest.raises(ConfigError, match=message):
        GangChoice(*flags)


def test_a_failure_has_its_controllers_reason(bench):
    work = tfjob()
    bench.orders(work.order(CREATE))
    set_condition(bench, work, "Failed", reason="BackoffLimitExceeded", message="3 restarts")
    report = bench.hub.child(work)
    assert (report.phase, report.reason) == ("Failed", "BackoffLimitExceeded")
    assert report.message == "3 restarts"


def test_an_end_that_could_not_be_read_is_read_again(bench, monkeypatch):
    work = tfjob()
    bench.orders(work.order(CREATE))
    with monkeypatch.context() as patch:
        patch.setattr(generic, "state_of", lambda _: State("Pending", "StatusUnreadable", "no jq"))
        set_condition(bench, work, "Succeeded")
    assert bench.hub.child(work).reason == "StatusUnreadable"
    bench.advance(5)
    assert bench.hub.child(work).phase == "Completed"


def test_an_object_that_an_operator_gave_the_jobs_marks_is_not_the_job(bench):
    work = tfjob()
    bench.orders(work.order(CREATE))
    job = bench.objects[work.ref]
    assert read_job(CLUSTER, TFJOB, job).attempt == work.key
    assert read_job(CLUSTER, BATCH_JOB, job).attempt is None


def test_a_pod_that_may_not_be_deleted_is_named(bench):
    work = tfjob()
    bench.orders(work.order(CREATE))
    server = put_pod(bench, work, "ps")
    bench.faults["delete", "Pod"] = FORBIDDEN
    set_condition(bench, work, "Succeeded")
    bench.advance(5)
    assert bench.hub.child(work).reason == "CleanupFailed"
    bench.faults.clear()
    bench.advance(60)
    assert (bench.hub.child(work).reason, server in bench.objects) == ("", False)


def test_a_job_is_fenced_with_its_group(bench):
    work = tfjob()
    bench.beat()
    bench.orders(work.order(CREATE, fence_seconds=30))
    assert set(bench.objects) == {work.ref, work.group}
    bench.advance(31)
    assert (bench.hub.presence(work), bench.objects) == ("FENCED", {})
