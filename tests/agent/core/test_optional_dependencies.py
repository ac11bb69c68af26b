"""Tests the dependencies that a member may lack, on the core alone."""

import orjson
import pytest

from hyperfed import marks
from hyperfed.allowance import PRIVILEGES, Allowance
from hyperfed.v1 import member_pb2 as pb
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


def claim(uid="one", size="1Gi", **spec):
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}} | spec
    made = dependency("PersistentVolumeClaim", "data", digest=uid + size, spec=spec)
    manifest = orjson.loads(made.manifest)
    manifest["metadata"]["annotations"][marks.WORKLOAD_UID] = uid
    made.manifest = orjson.dumps(manifest)
    return made


def tombstone(uid, key="claim/data"):
    return pb.Assignment(
        id=pb.AttemptId(workload_uid=uid, child=key), object=claim().object, intent=REMOVE
    )


CLAIM = Ref.of(claim().object)


@pytest.mark.parametrize("order", [tombstone("one"), tombstone("new", "claim/data/one")])
def test_only_its_own_tombstone_deletes_a_volume_claim(bench, order):
    work, _ = start(bench, claim())
    bench.orders(work.order(REMOVE), tombstone("other"), withdrawn_dependencies=[claim().object])
    bench.restart()
    bench.orders(full=True)
    bench.advance(3600)
    assert CLAIM in bench.objects
    bench.orders(order)
    assert CLAIM not in bench.objects


def test_a_claim_that_was_deleted_and_applied_anew_starts_empty(bench):
    start(bench, claim())
    before = bench.objects[CLAIM]["metadata"]["uid"]
    bench.orders(tombstone("one"), dependencies=[claim("two")])
    bench.advance(5)
    assert bench.objects[CLAIM]["metadata"]["uid"] != before


def test_a_deletion_is_not_lost_if_the_next_claim_of_that_name_overtakes_it(bench):
    start(bench, claim())
    before = bench.objects[CLAIM]["metadata"]["uid"]
    bench.orders(dependencies=[claim("two")])
    bench.orders(tombstone("one"))
    bench.advance(5)
    assert bench.objects[CLAIM]["metadata"]["uid"] != before


NAMED = orjson.loads(claim(volumeName="theirs").manifest)["spec"]
EPHEMERAL = {"name": "scratch", "ephemeral": {"volumeClaimTemplate": {"spec": NAMED}}}


@pytest.mark.parametrize("privileges", [(), ("named-volumes",)])
@pytest.mark.parametrize("where", ["pod", "own claim"])
def test_a_job_names_a_volume_only_with_the_owners_word(bench, where, privileges):
    bench.restart(allowance=Allowance(privileges=privileges))
    work, own_claims = Work(), []
    if where == "pod":
        work.manifest["spec"]["tasks"][0]["template"]["spec"]["volumes"] = [EPHEMERAL]
    else:
        own_claims = [claim(work.key.workload_uid, volumeName="theirs").manifest]
    bench.orders(work.order(CREATE, volume_claims=own_claims), full=True)
    refused = "volumeName needs the privilege named-volumes" in bench.hub.children[work.key].message
    assert (refused, bool(bench.sent("create"))) == (not privileges, bool(privileges))


def test_a_rollout_names_no_volume_either(bench):
    bench.orders(Work().order(CREATE))
    bench.orders(Work().edit(1, "/spec/template", {"spec": {"volumes": [EPHEMERAL]}}))
    assert "needs the privilege named-volumes" in bench.hub.children[Work().key].message
    assert bench.sent("patch") == []


def test_a_volume_claim_only_grows_and_keeps_its_volume(bench):
    start(bench, claim())
    bench.objects[CLAIM]["spec"]["volumeName"] = "assigned"
    for size in ("2Gi", "1Gi"):
        bench.orders(dependencies=[claim(size=size)])
        spec = bench.objects[CLAIM]["spec"]
        assert (spec["resources"]["requests"]["storage"], spec["volumeName"]) == ("2Gi", "assigned")


@pytest.mark.parametrize(("size", "reason"), [("5Gi", ""), ("1Mi", "ContentDiffers")])
def test_a_members_own_claim_must_be_large_enough_and_is_never_deleted(bench, size, reason):
    spec = orjson.loads(claim(size=size, storageClassName="fast").manifest)["spec"]
    theirs = bench.put(own(CLAIM, spec))
    assert start(bench, claim())[1].partition(":")[0] == reason
    bench.orders(tombstone("one"))
    assert bench.objects[CLAIM] == theirs


def service(**spec):
    spec = {"selector": {"app": "web"}, "ports": [{"port": 80}]} | spec
    return dependency("Service", "web", spec=spec)


SERVICE = Ref.of(service().object)
EXPOSED = {
    "type": "LoadBalancer",
    "ports": [{"port": 80, "nodePort": 30080}],
    "externalIPs": ["192.0.2.1"],
    "externalTrafficPolicy": "Local",
}


def test_a_service_is_confined_until_the_owner_allows_more(bench):
    work, _ = start(bench, service(**EXPOSED))
    selector = {"selector": {"app": "web", marks.MANAGED: "true"}}
    assert bench.objects[SERVICE]["spec"] == selector | {
        "type": "ClusterIP",
        "ports": [{"port": 80}],
    }
    bench.restart(allowance=Allowance(privileges=PRIVILEGES))
    bench.orders(work.order(KEEP), dependencies=[service(**EXPOSED)], full=True)
    assert bench.objects[SERVICE]["spec"] == selector | EXPOSED


@pytest.mark.parametrize("privileges", [(), ("load-balancers",)])
def test_annotations_that_could_expose_a_service_need_the_owners_word(bench, privileges):
    bench.restart(allowance=Allowance(privileges=privileges))
    bench.orders(full=True)
    harmless = {"prometheus.io/scrape": "true", "team": "a"}
    exposing = {"external-dns.alpha.kubernetes.io/hostname": "www.example.com"}
    annotated, manifest = service(), orjson.loads(service().manifest)
    manifest["metadata"]["annotations"] |= harmless | exposing
    annotated.manifest = orjson.dumps(manifest)
    start(bench, annotated)
    notes = bench.objects[SERVICE]["metadata"]["annotations"]
    given = {key: value for key, value in notes.items() if not key.startswith("hyperfed.io/")}
    assert given == harmless | (exposing if privileges else {})


def test_a_late_service_that_clashes_is_reported_and_the_job_runs_on(bench):
    theirs = bench.put(own(SERVICE, {"selector": {"app": "theirs"}, "ports": [{"port": 80}]}))
    bench.orders(Work().order(CREATE))
    bench.phase(Work(), "Running")
    bench.orders(Work(needs=[service()]).order(KEEP), dependencies=[service()])
    report = bench.hub.children[Work().key]
    assert (report.phase, report.reason) == ("Running", "ServiceRefused")
    assert bench.objects[SERVICE] == theirs


def test_a_service_stays_while_the_hub_has_forgotten_its_job(bench):
    work = Work()
    bench.orders(work.order(CREATE), dependencies=[service()])
    bench.orders(full=True)
    bench.advance(600)
    assert SERVICE in bench.objects
    bench.orders(work.order(KEEP))
    bench.advance(60)
    assert SERVICE not in bench.objects


def test_an_edit_waits_for_the_dependency_that_it_adds(bench):
    settings = dependency("ConfigMap", "settings", data={"a": "1"})
    theirs = Ref.of(settings.object)
    bench.put(own(theirs, {}) | {"data": {"a": "2"}})
    bench.orders(Work().order(CREATE))
    edit = Work(needs=[settings]).order(KEEP)
    revision = {"op": "add", "path": "/metadata/annotations/hyperfed.io~1revision", "value": "1"}
    edit.revision, edit.patch = 1, orjson.dumps([revision])
    bench.orders(edit, dependencies=[settings])
    assert (bench.sent("patch"), bench.hub.children[Work().key].reason) == ([], "PatchWaits")
    bench.delete(theirs)
    bench.advance(60)
    assert bench.hub.children[Work().key].revision == 1
