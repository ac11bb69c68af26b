"""Tests what the agent learns of its member's admission.

The refusals are kube-apiserver's words.
"""

import copy

import orjson
import pytest

from hyperfed.v1.member_pb2 import PodSample
from hyperfed_agent.core.cluster.dry_runs import KEEP_SECONDS, STALE_SECONDS
from hyperfed_agent.core.model import Sample
from hyperfed_agent.core.requests import Reply
from hyperfed_agent.core.state.index import WATCHED
from tests.agent.bench import UNREACHABLE, Bench
from tests.agent.objects import CHECK, CREATE, Work, batch_job, pod_spec

SHAPE = "default/shape"
GPU = "nvidia.com/gpu"
INSECURE = 'violates PodSecurity "restricted:latest": runAsNonRoot != true'
OVER = (
    "exceeded quota: q, requested: requests.cpu=4, used: requests.cpu={}, limited: requests.cpu={}"
)
NO_RIGHT = 'pods is forbidden: User "agent" cannot create resource "pods" in API group ""'
WEBHOOK = 'admission webhook "policy.example.com" denied the request: no pods on Fridays'


def forbidden(words):
    return Reply(403, reason="Forbidden", message=f'pods "hyperfed-dry-run" is forbidden: {words}')


class Admitting(Bench):
    """`admit` takes a pod, and changes it or gives a reply."""

    def __init__(self):
        self.admit = lambda pod: None
        super().__init__()

    def _act(self, request):
        if (request.verb, request.ref.kind) != ("dry-run", "Pod"):
            return super()._act(request)
        pod = copy.deepcopy(request.body)
        return self.admit(pod) or Reply(200, pod)

    def _list(self, request):
        if request.params.get("fieldSelector") != "type=Warning":
            return super()._list(request)
        return Reply(200, {"items": [o for ref, o in self.objects.items() if ref.kind == "Event"]})

    def tries(self):
        return [request for request in self.sent("dry-run") if request.ref.kind == "Pod"]

    def quota(self, hard, used, **spec):
        key = f"requests.{GPU}"
        status = {"hard": {key: hard}, "used": {key: used}}
        self.put(obj("ResourceQuota", "gpus", spec=spec, status=status))

    def told(self, work):
        child = self.hub.child(work)
        return self.hub.presence(work), child.reason, child.message


@pytest.fixture
def bench():
    member = Admitting()
    member.orders(full=True)
    return member


def obj(kind, name, namespace="default", **fields):
    metadata = {"name": name, "namespace": namespace, "creationTimestamp": "2030-01-01T00:00:00Z"}
    return {"apiVersion": "v1", "kind": kind, "metadata": metadata} | fields


def sample(assumed="", shape=SHAPE, **spec):
    pod = orjson.dumps({"metadata": {}, "spec": pod_spec() | spec})
    return PodSample(shape=shape, manifest=pod, task="worker", gang_size=2, assumed=assumed)


def submit(bench, name="j", intent=CREATE, **options):
    work = Work(name)
    bench.orders(work.order(intent, pods=[sample(**options)]))
    return work


def with_sidecar(pod):
    pod["spec"]["containers"].append({"name": "proxy", "resources": {"requests": {"cpu": "2"}}})


def test_a_known_shape_costs_no_request_before_its_create(bench):
    submit(bench, "first")
    assert [(r.verb, r.ref.kind) for r in bench.requests] == [
        ("dry-run", "Pod"),
        ("list", "ResourceQuota"),
        ("create", "Job"),
    ]
    bench.now += STALE_SECONDS + 1
    bench.requests.clear()
    submit(bench, "second")
    asked = [(r.verb, r.ref.kind) for r in bench.requests]
    assert asked.index(("create", "Job")) < asked.index(("dry-run", "Pod"))
    assert not bench.hub.admissions


def test_pods_that_would_be_larger_are_fitted_again_before_anything_is_created(bench):
    bench.admit = with_sidecar
    work = submit(bench)
    message = "admission adds 2 cpu to each pod of task worker"
    assert bench.told(work) == ("REJECTED", "PodsChanged", message)
    assert not bench.sent("create")
    change = bench.hub.admissions[SHAPE].change
    assert change == '{"requests":{"cpu":2000}}'
    assert bench.hub.presence(submit(bench, "refitted", assumed=change)) == "PRESENT"


def test_what_is_reported_follows_the_member_and_is_forgotten_once_unused(bench):
    bench.admit = with_sidecar
    submit(bench)
    bench.advance(600)
    assert len(bench.tries()) < 20
    bench.admit = lambda pod: forbidden(INSECURE)
    bench.advance(STALE_SECONDS)
    assert bench.hub.admissions[SHAPE].refusal == INSECURE
    bench.advance(KEEP_SECONDS)
    bench.requests.clear()
    bench.advance(600)
    assert (bench.hub.admissions, bench.tries()) == ({}, [])


def test_a_toleration_that_the_hub_counted_on_must_still_be_added(bench):
    work = submit(bench, assumed='{"tolerations":[{"key":"sandboxed","operator":"Exists"}]}')
    assert bench.told(work)[:2] == ("REJECTED", "PodsChanged")


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (INSECURE, "PodsRefused"),
        (OVER.format(0, 1), "PodsRefused"),
        (OVER.format(6, 8), "QuotaExceeded"),
        ('pod rejected: RuntimeClass "heavy" not found', "PodsRefused"),
    ],
)
def test_a_certain_refusal_stops_the_job_until_a_dry_run_passes(bench, words, reason):
    bench.admit = lambda pod: forbidden(words)
    work = submit(bench)
    assert bench.told(work) == ("REJECTED", reason, f"pods of task worker: {words}")
    assert bool(bench.hub.admissions) == (reason == "PodsRefused")
    submit(bench, intent=CHECK)
    bench.advance(100)
    assert bench.hub.presence(work) == "REJECTED"
    bench.admit = lambda pod: None
    bench.advance(60)
    assert (bench.hub.presence(work), bench.hub.admissions) == ("ACCEPTED", {})


@pytest.mark.parametrize(
    ("hard", "used", "spec", "reason"),
    [
        (1, 0, {}, "PodsRefused"),
        (8, 7, {}, "QuotaExceeded"),
        (8, 6, {}, ""),
        (1, 0, {"scopes": ["Terminating"]}, ""),
    ],
)
def test_a_quota_must_hold_the_whole_gang(bench, hard, used, spec, reason):
    bench.quota(hard, used, **spec)
    work = submit(bench)
    assert bench.told(work)[:2] == ("REJECTED" if reason else "PRESENT", reason)
    assert not reason or f"requested: requests.{GPU}=2, used: requests.{GPU}={used}" in (
        bench.hub.child(work).message
    )


@pytest.mark.parametrize(
    "reply",
    [
        Reply(403, message=NO_RIGHT),
        Reply(400, message=WEBHOOK),
        Reply(422, message='Pod "hyperfed-dry-run" is invalid: spec.containers[0].image: Required'),
        forbidden('error looking up service account x/default: serviceaccount "default" not found'),
        UNREACHABLE,
    ],
)
def test_a_dry_run_that_proves_nothing_stops_no_job(bench, reply):
    bench.admit = lambda pod: reply
    work = submit(bench)
    bench.pod(work, 0), bench.pod(work, 1)
    bench.advance(100)
    assert (bench.told(work), bench.hub.admissions) == (("PRESENT", "", ""), {})


def test_a_field_that_a_feature_gate_drops_is_named(bench):
    bench.admit = lambda pod: pod["spec"].pop("hostUsers") or None
    assert "drops spec.hostUsers" in bench.hub.child(submit(bench, hostUsers=False)).message


def test_so_is_one_of_a_batch_job(bench):
    work = batch_job()
    work.manifest["spec"]["successPolicy"] = {"rules": [{"succeededCount": 1}]}
    bench.core.kind_changed(work.ref.type, WATCHED)
    bench.faults["dry-run"] = Reply(200, batch_job().manifest)
    bench.orders(work.order(CREATE))
    assert bench.hub.presence(work) == "REJECTED"
    assert "drops spec.successPolicy" in bench.hub.child(work).message


def test_a_half_created_gang_is_reported_although_it_runs(bench):
    work = submit(bench)
    bench.pod(work, 0)
    bench.phase(work, "Running")
    bench.admit = lambda pod: forbidden(OVER.format(6, 8))
    bench.advance(2)
    assert bench.told(work) == (
        "PRESENT",
        "PodsRefused",
        f"pods of task worker: {OVER.format(6, 8)}",
    )
    bench.pod(work, 1)
    assert bench.told(work) == ("PRESENT", "", "")


@pytest.mark.parametrize(("about", "seconds"), [("j-workers-0", 2), ("jobs-of-others", 16)])
def test_a_webhooks_no_counts_once_a_controller_has_it_or_no_pod_comes(bench, about, seconds):
    bench.admit = lambda pod: Reply(400, message=WEBHOOK)
    work = submit(bench)
    bench.phase(work, "Pending")
    bench.put(obj("Event", "e", involvedObject={"name": about}, reason="Any", message=WEBHOOK))
    bench.advance(seconds - 0.1)
    assert bench.told(work)[1] == ""
    bench.advance(0.2)
    assert bench.told(work) == ("PRESENT", "PodsRefused", WEBHOOK)


def test_a_cached_yes_that_was_out_of_date_comes_to_light_when_pods_get_no_node(bench):
    submit(bench, "first")
    bench.admit = with_sidecar
    work = submit(bench)
    bench.pod(work, 0, "Pending", ""), bench.pod(work, 1, "Pending", "")
    bench.advance(2)
    assert bench.told(work)[:2] == ("PRESENT", "PodsChanged")
    assert SHAPE in bench.hub.admissions


def test_a_question_is_answered_before_the_namespace_and_the_account_have_come(bench):
    def admit(pod):
        if pod["metadata"]["namespace"] != "default":
            return Reply(404, {"name": "new"}, "NotFound", 'namespaces "new" not found')
        if "serviceAccountName" in pod["spec"]:
            return forbidden("error looking up service account default/runner: not found")
        with_sidecar(pod)
        pod["spec"]["tolerations"] = [{"key": "sandboxed", "operator": "Exists"}]
        return None

    bench.admit = admit
    asked = [sample(shape=shape, serviceAccountName="runner") for shape in ("new/a", "../b")]
    bench.core.ask_admission(map(Sample.of, asked), bench.now)
    assert bench.core.admission_answer(["new/a"]) is None
    bench.settle()
    assert bench.core.admission_answer(["new/a", "../b"]) == ["new/a"]
    change = orjson.loads(bench.hub.admissions["new/a"].change)
    assert change == {"tolerations": [{"key": "sandboxed", "operator": "Exists"}]}


@pytest.mark.parametrize("on", [True, False])
def test_a_gpu_taint_has_the_agent_find_out_about_the_plugin(bench, on):
    def admit(pod):
        names = pod["spec"]["containers"][0]["resources"]["limits"]
        added = [
            {"key": n, "operator": "Exists", "effect": "NoSchedule"} for n in names if "/" in n
        ]
        pod["spec"]["tolerations"] = added if on else []

    bench.admit = admit
    bench.put(obj("Namespace", "default", ""))
    assert not bench.tries()
    bench.put(obj("Node", "n1", "", spec={"taints": [{"key": GPU, "effect": "NoSchedule"}]}))
    assert list(bench.hub.member.admission) == ["ExtendedResourceToleration"] * on
    assert bench.hub.presence(submit(bench)) == "PRESENT"
    assert not bench.hub.admissions
