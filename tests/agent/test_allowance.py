"""The limits that a member's owner sets hold whatever the hub orders."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from hyperfed import ConfigError
from hyperfed.allowance import Allowance
from hyperfed_agent.agent import AgentSettings, guarded
from hyperfed_agent.watch import watches
from tests.agent.objects import CHECK, CREATE, KEEP, REMOVE, Work, dependency, tfjob

WRITES = ("create", "dry-run", "replace", "patch", "delete")


def limit(bench, namespaces=(), kinds=(), secrets=None):
    bench.restart(allowance=Allowance.parse(namespaces, kinds, secrets))
    bench.orders(full=True)
    bench.requests.clear()


def test_kinds_go_by_any_of_their_words():
    parsed = Allowance.parse(["a, team-*", "a"], ["vj,TFJob", "jobs.batch", "Trainer.example.com"])
    assert parsed == Allowance(
        ("a", "team-*"), ("vcjob", "tfjob", "batchjob", "trainer.example.com")
    )
    assert not parsed.job_refusal("example.com/v2", "Trainer", "team-b")
    assert parsed.job_refusal("example.org/v1", "Trainer", "team-b")
    assert Allowance(("*",)).namespace_refusal("")


@pytest.mark.parametrize(
    ("namespaces", "kinds", "words"),
    [
        ([""], [], "neither a namespace"),
        (["Team"], [], "neither a namespace"),
        ([], [""], "no kind"),
        ([], ["secrt"], "did you mean secret"),
        ([], ["hyperjob"], "of the kind vcjob"),
        ([], ["pp"], "writes no PropagationPolicy"),
    ],
)
def test_a_faulty_limit_is_refused(namespaces, kinds, words):
    with pytest.raises(ConfigError, match=words):
        Allowance.parse(namespaces, kinds)


@pytest.mark.parametrize("intent", [CHECK, CREATE])
def test_nothing_is_written_in_another_namespace(bench, intent):
    limit(bench, ["team-*"])
    needs = [dependency("Namespace", "prod"), dependency("Secret", "login", "prod")]
    work = Work(namespace="prod", needs=needs)
    bench.orders(work.order(intent), dependencies=[*needs, dependency("Secret", "x", "default")])
    bench.advance(120)
    assert bench.requests == []
    report = bench.hub.child(work)
    assert (bench.hub.presence(work), report.reason) == ("REJECTED", "NotAllowed")
    assert report.message == "its owner doesn't allow the namespace prod, only team-*"


def test_another_kind_is_refused_with_its_pod_group(bench):
    limit(bench, ["default"], ["vcjob"])
    forbidden, allowed = tfjob("forbidden"), Work("allowed")
    bench.orders(forbidden.order(CREATE), allowed.order(CREATE))
    assert [request.ref for request in bench.sent(*WRITES)] == [allowed.ref]
    assert "the kind tfjob" in bench.hub.child(forbidden).message


def test_a_forbidden_dependency_must_be_the_members_own(bench):
    limit(bench, kinds=["vcjob"])
    login = dependency("Secret", "login")
    work = Work(needs=[login])
    bench.orders(work.order(CHECK), dependencies=[login])
    assert "doesn't allow the kind secret" in bench.hub.child(work).message
    metadata = {"name": "login", "namespace": "default"}
    bench.put({"apiVersion": "v1", "kind": "Secret", "metadata": metadata})
    bench.advance(120)
    bench.orders(work.order(CREATE))
    assert [request.ref for request in bench.sent("create", "replace")] == [work.ref]


def test_a_secret_travels_only_to_a_named_namespace(bench):
    limit(bench, secrets="lab")
    here, there = dependency("Secret", "login", "lab"), dependency("Secret", "login")
    named, other = Work("named", namespace="lab", needs=[here]), Work("other", needs=[there])
    plain = Work("plain")
    works = (named, other, plain)
    bench.orders(*(work.order(CREATE) for work in works), dependencies=[here, there])
    assert [bench.hub.presence(work) for work in works] == ["PRESENT", "REJECTED", "PRESENT"]
    assert "Secret default/login: its owner doesn't allow" in bench.hub.child(other).message
    assert "secretNamespaces" in bench.hub.child(other).message
    assert {r.ref.namespace for r in bench.requests if r.ref.kind == "Secret"} == {"lab"}


@pytest.mark.parametrize("text", ["team-*", "a,", "A"])
def test_secret_namespaces_are_plain_names(text):
    with pytest.raises(ConfigError, match="not the name of a namespace"):
        Allowance.parse((), (), text)


@pytest.mark.parametrize(
    ("allowed", "forbidden"),
    [
        ([], {"own", "kube-system"}),
        (["*"], {"own", "kube-system"}),
        (["*", "kube-system"], {"own"}),
    ],
)
def test_no_job_runs_beside_credentials_unless_the_owner_names_that_namespace(allowed, forbidden):
    given = Allowance.parse(allowed, ())
    allowance = guarded(AgentSettings((), Path(), lease_namespace="own", allowance=given)).allowance
    assert set(filter(allowance.namespace_refusal, ("own", "kube-system", "default"))) == forbidden


def test_what_predates_a_limit_runs_on_unedited_and_can_be_removed(bench):
    settings = dependency("ConfigMap", "settings")
    work = Work(needs=[settings])
    bench.orders(work.order(CREATE), dependencies=[settings])
    bench.phase(work, "Running")
    limit(bench, ["other"])
    bench.orders(work.edit(1), dependencies=[dependency("ConfigMap", "settings", digest="2")])
    assert bench.sent(*WRITES) == []
    assert bench.hub.presence(work) == "PRESENT"
    assert "doesn't allow the namespace" in bench.hub.child(work).message
    bench.orders(work.order(REMOVE), full=True)
    bench.advance(10)
    assert (bench.hub.presence(work), bench.objects) == ("GONE", {})


@pytest.mark.parametrize("intent", [KEEP, REMOVE])
def test_a_uid_gives_the_hub_no_hold_on_someone_elses_job(bench, intent):
    work = Work()
    theirs = bench.put(work.foreign())
    limit(bench, ["other"])
    bench.orders(work.order(intent, member_uid=theirs["metadata"]["uid"], fence_seconds=10))
    bench.advance(120)
    assert bench.sent(*WRITES) == []
    assert bench.hub.presence(work) in ("VANISHED", "GONE")


@pytest.mark.parametrize(
    ("allowed", "named", "places"),
    [
        ([], None, [""]),
        (["a", "team-*"], None, [""]),
        (["a", "b"], None, ["/namespaces/a", "/namespaces/b"]),
        ([], "", []),
        (["team-*"], "team-a", ["/namespaces/team-a"]),
    ],
)
def test_secrets_are_watched_only_in_named_namespaces(bench, monkeypatch, allowed, named, places):
    limit(bench, allowed, secrets=named)
    paths = []
    monkeypatch.setattr(watches, "Informer", lambda client, path, *_, **__: paths.append(path))
    watches.Watches(None, SimpleNamespace(core=bench.core), "member")
    secrets = [path for path in paths if path.endswith("/secrets")]
    assert secrets == [f"/api/v1{place}/secrets" for place in places]
