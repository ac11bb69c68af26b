"""Tests the dependencies that a member may lack, on the core alone."""

import pytest

from hyperfed.allowance import Allowance
from hyperfed_agent.core.model import Ref
from hyperfed_agent.core.requests import Reply
from tests.agent.bench import NOT_SERVED
from tests.agent.objects import CREATE, KEEP, REMOVE, Work, dependency


def gpus(**exactly):
    request = {"name": "gpus", "exactly": {"deviceClassName": "gpu.nvidia.com", **exactly}}
    return {"spec": {"devices": {"requests": [request]}}}


def template(digest="1", **exactly):
    return dependency("ResourceClaimTemplate", "gpus", digest=digest, spec=gpus(**exactly))


def own(ref, spec):
    metadata = {"name": ref.name, "namespace": ref.namespace}
    return {"apiVersion": ref.api_version, "kind": ref.kind, "metadata": metadata, "spec": spec}


def start(bench, needed, name="j"):
    """Orders a job that needs the dependency. Returns the job, and why it isn't created."""
    work = Work(name, needs=[needed])
    bench.orders(work.order(CREATE), dependencies=[needed])
    report = bench.hub.children[work.key]
    return work, "" if work.ref in bench.objects else f"{report.reason}: {report.message}"


TEMPLATE = Ref.of(template().object)


def test_a_template_comes_before_its_job_and_goes_after_it(bench):
    work, _ = start(bench, template())
    assert [r.ref.kind for r in bench.sent("create")] == ["ResourceClaimTemplate", "Job"]
    bench.orders(work.order(KEEP), withdrawn_dependencies=[template().object])
    assert TEMPLATE in bench.objects
    bench.orders(work.order(REMOVE))
    assert TEMPLATE not in bench.objects


@pytest.mark.parametrize(("count", "reason"), [(1, ""), (8, "ContentDiffers")])
def test_a_members_own_template_must_ask_for_the_same(bench, count, reason):
    theirs = bench.put(own(TEMPLATE, gpus(allocationMode="ExactCount", count=count)))
    assert start(bench, template())[1].partition(":")[0] == reason
    assert bench.objects[TEMPLATE] == theirs


@pytest.mark.parametrize("reply", [NOT_SERVED, Reply(403, message="is forbidden")])
def test_without_the_api_or_the_rights_no_job_is_created(bench, reply):
    bench.faults["get", TEMPLATE.kind] = reply
    assert start(bench, template())[1].startswith(f"DependencyRefused: {TEMPLATE}: ")


def test_admin_access_needs_the_owners_word(bench):
    assert "needs the privilege admin-access" in start(bench, template(adminAccess=True))[1]
    bench.restart(allowance=Allowance(privileges=("admin-access",)))
    bench.orders(full=True)
    assert start(bench, template(adminAccess=True), "other")[1] == ""


def test_a_template_is_not_replaced_under_a_running_job(bench):
    work, _ = start(bench, template())
    bench.phase(work, "Running")
    bench.faults["replace"] = Reply(422, message="field is immutable")
    assert "still uses an earlier" in start(bench, template("2", count=8), "other")[1]
    assert bench.objects[TEMPLATE]["spec"] == gpus()
    bench.orders(work.order(REMOVE))
    bench.advance(60)
    assert bench.objects[TEMPLATE]["spec"] == gpus(count=8)
