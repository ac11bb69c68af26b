"""Work waits for the objects of the control cluster that the hub hasn't accepted."""

import pytest

from hyperfed import registry
from hyperfed.manifests import check
from hyperfed_services.api.ownership import bridged
from hyperfed_services.bridge.refusals import unaccepted
from hyperfed_services.store.format import Stored
from tests.hub.builders import gang, job, only, override, policy, priority_class, queue, selecting
from tests.hub.world import World
from tests.sdk.manifests.builders import with_metadata


def refuse(world, obj, earlier=None, namespace="default"):
    kind = registry.kind_of(obj)
    obj = with_metadata(obj, namespace=namespace if kind.namespaced else "")
    world.state.set_unaccepted("key", unaccepted(kind, obj, "it is faulty", earlier))
    world.settle()


def accept(world):
    world.state.set_unaccepted("key", None)
    world.settle()


def taken(obj, uid="u"):
    return Stored(bridged(check(obj)[0], uid, "control"), 0)


@pytest.mark.parametrize(
    "refused",
    [
        policy("rule", selecting(name="job")),
        policy("rule", selecting(name="job"), kind=registry.CLUSTER_PROPAGATION_POLICY),
        override("rule", selector=selecting(name="job")),
        queue("rule"),
        priority_class("rule", 1),
    ],
    ids=lambda obj: obj["kind"],
)
def test_a_job_waits_for_what_would_restrict_or_change_it(refused):
    world = World(queue("rule"), priority_class("rule", 1), a=2)
    refuse(world, refused)
    world.apply(job(queue="rule", priorityClassName="rule"), job("other"))
    assert (world.running(), world.running("other")) == ({}, {"a": 1})
    message = f"waits for {refused['kind']} rule, which is refused: it is faulty"
    assert message in world.why()["message"]
    accept(world)
    assert world.running() == {"a": 1}


@pytest.mark.parametrize(
    "spec",
    [
        None,
        {"resourceSelector": [selecting(name="other")]},
        {"resourceSelectors": [selecting(nmae="other")]},
        {"resourceSelectors": [selecting(labelSelector={"matchExpressions": [3]})]},
        {"resourceSelectors": [{"apiVersion": "batch.volcano.sh/v1alpha1", "kind": "Jbo"}]},
        {"resourceSelectors": "all"},
    ],
)
def test_faulty_selectors_may_mean_anything_in_the_namespace(spec):
    world = World(a=2)
    refuse(world, policy() | {"spec": spec})
    world.apply(job())
    assert world.running() == {}
    refuse(world, policy() | {"spec": spec}, namespace="another")
    assert world.running() == {"a": 1}


def test_a_policy_may_name_one_child():
    world = World(a=2)
    refuse(world, policy(selector=selecting(name="job-g-1")))
    world.apply(gang())
    assert world.running() == {}


def test_a_refused_edit_holds_a_job_that_was_waiting_and_stops_none():
    old = policy(clusterAffinity=only("a"))
    world = World(old, job("first"), a=1)
    world.apply(job())
    refuse(world, policy(selector=selecting(name="another")), taken(old))
    assert (world.running("first"), world.why("first")) == ({"a": 1}, None)
    world.delete("first")
    assert world.running() == {}
    accept(world)
    assert world.running() == {"a": 1}


def test_a_jobs_own_refused_edit_holds_it_only_until_it_has_begun():
    def refuse_edit():
        uid = world.uids["job"]
        refuse(world, with_metadata(job(), uid=uid), taken(job(), uid))

    world = World(job("first"), a=1)
    world.apply(job())
    refuse_edit()
    world.delete("first")
    assert "the last edit of Job job is refused" in world.why()["message"]
    accept(world)
    refuse_edit()
    assert (
        world.state.catalog.awaited(world.state.workloads[world.uids["job"]], world.placement())
        is None
    )


def test_a_job_with_a_refused_edit_runs_again_after_it_lost_its_place():
    world = World(job(), a=1, b=1)
    uid = world.uids["job"]
    refuse(world, with_metadata(job(), uid=uid), taken(job(), uid))
    world.configure("a", draining=True)
    assert world.running() == {"b": 1}


def test_the_hubs_own_queue_outranks_a_namesake_in_the_control_cluster():
    own = Stored(with_metadata(check(queue())[0], uid="u"), 0)
    assert unaccepted(registry.QUEUE, queue(), "the name is taken", own) is None
