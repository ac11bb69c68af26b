"""A Kubeflow job becomes the controller of its PodGroup, as an operator with a gang flag needs."""

import pytest

from hyperfed_agent.core.requests import Reply
from hyperfed_agent.core.resources import POD_GROUPS
from tests.agent.bench import UNREACHABLE
from tests.agent.objects import CREATE, KEEP, TFJOB, marked, tfjob


def owners(bench, work):
    return bench.objects[work.group]["metadata"].get("ownerReferences")


def reference(uid):
    return {
        "apiVersion": TFJOB.api_version,
        "kind": "TFJob",
        "name": "j",
        "uid": uid,
        "controller": True,
    }


def unmarked_group(work, **metadata):
    return marked(work.group, {}) | {"metadata": {"name": "j", "namespace": "default", **metadata}}


@pytest.mark.parametrize("group", POD_GROUPS)
def test_the_job_controls_its_group_after_one_write(bench, group):
    work = tfjob(group=group)
    bench.orders(work.order(CREATE))
    assert owners(bench, work) == [reference(bench.objects[work.ref]["metadata"]["uid"])]
    bench.restart()
    bench.orders(work.order(KEEP), full=True)
    bench.advance(600)
    assert [request.ref for request in bench.sent("patch")] == [work.group]


@pytest.mark.parametrize("journal", [True, False])
def test_the_next_agent_does_it_for_one_that_never_did(bench, journal):
    work = tfjob()
    bench.faults["patch"] = UNREACHABLE
    bench.orders(work.order(CREATE))
    bench.faults.clear()
    bench.journal = bench.journal if journal else {}
    bench.restart()
    assert owners(bench, work) == [reference(bench.objects[work.ref]["metadata"]["uid"])]


def test_a_refusal_is_reported_until_it_ends(bench):
    work = tfjob()
    bench.faults["patch"] = Reply(403, message="cannot patch podgroups")
    bench.orders(work.order(CREATE))
    assert bench.hub.child(work).message.endswith("PodGroup default/j: cannot patch podgroups")
    bench.faults.clear()
    bench.advance(1)
    assert (len(owners(bench, work)), bench.hub.child(work).message) == (1, "")


def test_a_group_that_someone_has_put_in_its_place_is_left_alone(bench):
    work = tfjob()
    bench.orders(work.order(CREATE))
    bench.put(unmarked_group(work))
    bench.restart()
    assert owners(bench, work) is None


def test_the_group_that_an_operator_made_for_an_earlier_job_is_waited_for(bench):
    work = tfjob(attempt=2)
    bench.put(unmarked_group(work, ownerReferences=[reference("gone")]))
    bench.orders(work.order(CREATE))
    assert bench.hub.presence(work) == "DELAYED"
    bench.delete(work.group)
    bench.advance(1)
    assert bench.hub.presence(work) == "PRESENT"
