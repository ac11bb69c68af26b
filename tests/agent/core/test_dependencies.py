"""Tests objects that travel with children, on the core alone."""

import orjson
import pytest

from hyperfed import marks
from hyperfed.v1.member_pb2 import Dependency
from hyperfed_agent.core.model import Ref
from hyperfed_agent.core.requests import Reply
from tests.agent.bench import UNREACHABLE
from tests.agent.objects import CHECK, CREATE, KEEP, Work, dependency

home = dependency("Namespace", "team")
settings = dependency("ConfigMap", "settings", "team", data={"a": "1"})
SETTINGS = Ref.of(settings.object)
work = Work(namespace="team", needs=[settings, home])
THEIRS = {"apiVersion": "v1", "kind": "ConfigMap"} | {
    "metadata": {"name": "settings", "namespace": "team"},
    "data": {"a": "1"},
}


@pytest.fixture
def running(bench):
    bench.orders(work.order(CREATE), dependencies=[settings, home])
    bench.phase(work, "Running")
    return bench


def test_the_namespace_comes_first_and_the_job_last(running):
    assert [r.ref.kind for r in running.sent("create")] == ["Namespace", "ConfigMap", "Job"]


def test_many_children_share_one_read_of_the_members_own_object(bench):
    stored = bench.put(THEIRS)
    orders = [Work(f"j{n}", namespace="team", needs=[settings]).order(CREATE) for n in range(50)]
    bench.orders(*orders, dependencies=[settings])
    bench.orders(full=True)
    bench.advance(600)
    assert bench.objects[SETTINGS] == stored
    assert [r.verb for r in bench.requests if r.ref == SETTINGS] == ["get"]
    assert len(bench.sent("create")) == 50


def test_ours_steps_in_for_the_next_child_when_the_members_own_has_gone(bench):
    bench.put(THEIRS)
    bench.orders(dependencies=[settings, home])
    bench.delete(SETTINGS)
    bench.orders(work.order(CREATE))
    assert bench.objects[SETTINGS]["data"] == {"a": "1"}


PULLS = {"imagePullSecrets": [{"name": "registry"}]}


@pytest.mark.parametrize(
    ("kind", "ours", "theirs", "serves"),
    [
        ("ConfigMap", {"data": {"a": "1"}}, {"data": {"a": "1"}, "immutable": True}, True),
        ("ConfigMap", {"data": {"a": "1"}}, {"data": {"a": "2"}}, False),
        ("ConfigMap", {"data": {"a": "1"}}, {"data": {"a": "1", "b": "2"}}, False),
        ("ConfigMap", {"binaryData": {"a": "MQ=="}}, {}, False),
        ("Secret", {"stringData": {"a": "1"}}, {"data": {"a": "MQ=="}, "type": "Opaque"}, True),
        ("Secret", {"data": {"a": "MQ=="}}, {"data": {"a": "Mg=="}}, False),
        ("Secret", {"data": {"a": "MQ=="}}, {"data": {"a": "MQ=="}, "type": "example/x"}, False),
        ("ServiceAccount", {}, PULLS, True),
        ("ServiceAccount", PULLS, {}, False),
        ("ServiceAccount", {"automountServiceAccountToken": False}, {}, False),
        ("PriorityClass", {"value": 1}, {"value": 2}, True),
    ],
)
@pytest.mark.parametrize("labels", [{}, {marks.MANAGED: "true"}], ids=["own", "another hub's"])
def test_the_members_own_serves_only_with_the_same_content(
    bench, kind, ours, theirs, serves, labels
):
    needed = dependency(kind, "x", **ours)
    ref, needy = Ref.of(needed.object), Work(needs=[needed])
    metadata = {"name": "x", "namespace": ref.namespace, "labels": labels}
    stored = bench.put({"apiVersion": ref.api_version, "kind": kind, "metadata": metadata} | theirs)
    bench.orders(needy.order(CREATE), dependencies=[needed])
    assert bench.hub.presence(needy) == ("PRESENT" if serves else "REJECTED")
    assert bench.objects[ref] == stored
    if not serves:
        assert bench.hub.child(needy).message == (
            f"it has a {kind} default/x of its own that differs from the hub's; rename one, or "
            """annotate the hub's with hyperfed.io/use-existing: "true" to use the cluster's"""
        )


def test_a_refusal_for_other_content_stands_until_the_user_opts_in(bench):
    stored = bench.put(THEIRS | {"data": {"a": "theirs"}})
    bench.orders(work.order(CREATE), dependencies=[settings, home])
    bench.orders(work.order(CHECK))
    bench.advance(300)
    assert bench.hub.child(work).reason == "ContentDiffers"
    opted = orjson.loads(settings.manifest)
    opted["metadata"]["annotations"][marks.USE_EXISTING] = "true"
    bench.orders(dependencies=[Dependency(object=settings.object, manifest=orjson.dumps(opted))])
    assert bench.hub.presence(work) == "ACCEPTED"
    assert bench.objects[SETTINGS] == stored


def test_ours_is_updated_and_put_back(running):
    running.orders(dependencies=[dependency("ConfigMap", "settings", "team", "2", data={"a": "2"})])
    assert running.objects[SETTINGS]["metadata"]["annotations"][marks.HASH] == "2"
    running.delete(SETTINGS)
    assert running.objects[SETTINGS]["data"] == {"a": "2"}


def test_an_invalid_update_does_not_cost_the_old_object(running):
    running.faults = {"replace": Reply(422), "dry-run": Reply(422)}
    running.orders(dependencies=[dependency("ConfigMap", "settings", "team", "2")])
    assert running.objects[SETTINGS]["data"] == {"a": "1"}


def test_ours_stays_while_a_job_needs_it_and_a_namespace_for_good(running):
    running.restart()
    running.orders(full=True)
    assert SETTINGS in running.objects
    running.phase(work, "Completed")
    assert [request.ref for request in running.sent("delete")] == [SETTINGS]


def test_nothing_is_deleted_before_whole_orders(running):
    running.phase(work, "Completed")
    running.restart()
    running.orders(work.order(KEEP), full=True, more=True)
    running.advance(600)
    running.orders(full=True, dependencies=[settings, home])
    assert not running.sent("delete")
    running.orders(withdrawn_dependencies=[settings.object])
    assert SETTINGS not in running.objects


@pytest.mark.parametrize("kind", ["Namespace", "ConfigMap"])
@pytest.mark.parametrize(
    ("fault", "presence"), [(Reply(403, message="no"), "REJECTED"), (UNREACHABLE, "DELAYED")]
)
def test_its_failure_is_the_childs(bench, kind, fault, presence):
    bench.faults["create", kind] = fault
    bench.orders(work.order(CHECK), dependencies=[settings, home])
    bench.advance(100)
    assert bench.hub.presence(work) == presence
    assert bench.hub.child(work).message.startswith(f"{kind} team")
    assert len(bench.requests) < 80
    bench.faults.clear()
    bench.advance(60)
    assert bench.hub.presence(work) == "ACCEPTED"


def test_a_refusal_that_quotes_a_secret_is_not_passed_on(bench):
    secret = dependency("Secret", "key", stringData={"key": "hunter2"})
    needy = Work(needs=[secret])
    bench.faults["create"] = Reply(400, {"causes": [{"field": "data"}]}, "", "hunter2 is weak")
    bench.orders(needy.order(CREATE), dependencies=[secret])
    assert bench.hub.child(needy).message.startswith("Secret default/key: HTTP 400 about data")
    assert "hunter2" not in repr((bench.hub.parts, bench.journal, bench.requests))
