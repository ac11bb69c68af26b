"""Tests flows over several clusters, judged by what the members saw."""

import random
import socket
import threading
import time
from collections import namedtuple
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import pairwise

import pytest

from hyperfed_sandbox.standin.node.kubelet import RUN_SECONDS
from tests.e2e.builders import job_spec, manifest
from tests.e2e.member import names, revision
from tests.hub.builders import override
from tests.support import REFERENCE, ROOT, needs_reference, until

API = "flow.volcano.sh/v1alpha1"
PIPELINE = ROOT / "examples" / "pipeline.yaml"
_FOREVER = {
    "path": "/spec/tasks/0/template/metadata",
    "operator": "add",
    "value": {"annotations": {RUN_SECONDS: "inf"}},
}
HOLD = override("hold", plaintext=[_FOREVER])
"""Pods run until they are told to end, and not for five seconds."""

Span = namedtuple("Span", "created started completed")


def template(name, pods=1, **options):
    return manifest(API, "JobTemplate", name, spec=job_spec(pods, **options))


def step(name, *targets, probe=None, **fields):
    depends_on = {"targets": list(targets)} | ({"probe": probe} if probe else {})
    return {"name": name, "template": "t", "dependsOn": depends_on, **fields}


def flow(*steps, **spec):
    return manifest(API, "JobFlow", "f", spec={"flows": list(steps), **spec})


def steps(fed, job):
    return {step.name: step for step in fed.status(job).steps}


def phases(fed, job):
    return {name: step.phase for name, step in steps(fed, job).items()}


def ran(fed):
    return names(job for _, job in fed.jobs_ever())


def running(fed, name):
    """Wait until a member runs that VCJob, and give the member."""
    members = fed.members.values()
    [member] = until(lambda: [member for member in members if member.phase(name) == "Running"])
    return member


def finish(fed, name, code=0):
    member = running(fed, name)
    member.end(name, code)
    return member


def spans(fed):
    """For each VCJob, the revisions in its member of its creation, its start and its completion."""
    return {
        job["metadata"]["name"]: Span(
            revision(job),
            *(fed[cluster].history["Job"].reached(job, p) for p in ("Running", "Completed")),
        )
        for cluster, job in fed.jobs_ever()
    }


@needs_reference
@pytest.mark.parametrize("attended", [True, pytest.param(False, marks=pytest.mark.long)])
def test_volcanos_example_runs_in_order_and_leaves_nothing(fed, attended):
    folder = REFERENCE / "manifests/jobflow"
    files = [folder / f"volcano--jobflow-{kind}.yaml" for kind in ("JobTemplate", "JobFlow")]
    job = fed.apply(*[HOLD] * attended, *files)
    for wave in ("a", "b", "cd", "e") if attended else ():
        for member, name in [(running(fed, f"test-{name}"), f"test-{name}") for name in wave]:
            member.end(name)
    fed.reaches(job, "Completed")
    seen = [f"test-{name}" for name in "abcde"]
    a, b, c, d, e = map(spans(fed).get, seen)
    for earlier, later in ((a, b), (b, c), (b, d), (c, e), (d, e)):
        assert earlier.completed < later.created
    assert max(c.started, d.started) < min(c.completed, d.completed)
    until(lambda: not any(member.list("Job") for member in fed.members.values()))
    assert (ran(fed), fed.hub.list("vcjob")) == (seen, [])
    status = fed.hub.get(job).to_dict()["status"]
    assert (status["state"]["phase"], status["completedJobs"]) == ("Succeed", seen)


PARTS = ("pipeline-train-part-0", "pipeline-train-part-1")


@pytest.mark.long
def test_the_example_runs_on_three_clusters(fed):
    job = fed.apply(HOLD, PIPELINE)
    assert finish(fed, "pipeline-prepare").name == "north"
    trainers = [running(fed, part) for part in PARTS]
    until(lambda: sum(len(fed.pods_running(part)) for part in PARTS) == 25)
    assert {member.name for member in trainers} == {"west", "east"}
    finish(fed, PARTS[0])
    until(lambda: trainers[0].phase(PARTS[0]) == "Completed")
    assert not fed.created("pipeline-evaluate")
    finish(fed, PARTS[1])
    assert finish(fed, "pipeline-evaluate") in trainers
    fed.reaches(job, "Completed")
    assert ran(fed) == ["pipeline-evaluate", "pipeline-prepare", *PARTS]
    assert phases(fed, job)["clean-up"] == "Skipped"
    fed.hub.delete(job)
    until(lambda: not any(member.list("Job") for member in fed.members.values()))


@pytest.mark.long
def test_the_example_cleans_up_after_its_training_failed_twice(fed):
    job = fed.apply(HOLD, PIPELINE)
    finish(fed, "pipeline-prepare")
    for tries in (1, 2):
        until(lambda n=tries: all(len(fed.created(part)) == n for part in PARTS))
        until(lambda: sum(len(fed.pods_running(part)) for part in PARTS) == 25)
        for part in PARTS:
            finish(fed, part, 1)
    assert finish(fed, "pipeline-clean-up").name == "north"
    fed.reaches(job, "Completed")
    assert ran(fed) == sorted(["pipeline-prepare", "pipeline-clean-up", *PARTS, *PARTS])
    assert list(phases(fed, job).values()) == ["Completed", "Failed", "Skipped", "Completed"]


@pytest.mark.long
def test_the_hub_is_killed_around_every_step(fed):
    chain = [step("a"), step("b", "a"), step("c", "b"), step("d", "c")]
    job = fed.apply(template("t", ttlSecondsAfterFinished=0), flow(*chain))
    fed.restart("hub")

    member = running(fed, "f-a")
    fed.box.kill("hub")
    member.end("f-a")
    until(lambda: member.phase("f-a") == "Completed")
    fed.revive()

    finish(fed, "f-b")
    fed.restart("hub")

    finish(fed, "f-c")
    until(lambda: fed.created("f-d"))
    fed.restart("hub", "etcd")

    finish(fed, "f-d")
    fed.restart("hub")
    fed.reaches(job, "Completed")
    fed.settle()
    assert ran(fed) == ["f-a", "f-b", "f-c", "f-d"]
    assert len(fed.pods_ever()) == 4


@pytest.mark.long
def test_kills_at_random_moments_of_a_quick_flow(fed):
    rng, count = random.Random(1), 16
    chain = [step(f"s{n:02}", *[f"s{n - 1:02}"] * bool(n)) for n in range(count)]
    again = step("again", "s03", repeat=3)
    quick = template("t", seconds=0, ttlSecondsAfterFinished=0)
    job = fed.apply(quick, flow(*chain, again, jobRetainPolicy="delete"))
    for victims in (["hub"], ["etcd"], ["hub"], ["hub", "etcd"]):
        before = len(ran(fed))
        until(lambda before=before: len(ran(fed)) > min(before, count))
        time.sleep(rng.uniform(0, 0.4))  # It chooses the moment; no check depends on it.
        fed.restart(*victims)
    fed.reaches(job, "Completed")
    fed.settle()
    assert ran(fed) == ["f-again"] * 3 + [f"f-{item['name']}" for item in chain]
    seen = spans(fed)
    for earlier, later in pairwise(seen[f"f-{item['name']}"] for item in chain):
        assert earlier.completed < later.created


@pytest.mark.long
def test_a_finished_step_that_expires_or_is_deleted_doesnt_run_again(fed):
    expiring = {"jobSpec": {"ttlSecondsAfterFinished": 0}}
    job = fed.apply(template("t"), flow(step("a", patch=expiring), step("b"), step("c", "a", "b")))
    finish(fed, "f-a")
    member = finish(fed, "f-b")
    running(fed, "f-c")
    member.delete("Job", "f-b")
    until(lambda: not fed.holders("Job", "f-a") | fed.holders("Job", "f-b"))
    finish(fed, "f-c")
    fed.reaches(job, "Completed")
    fed.settle()
    assert ran(fed) == ["f-a", "f-b", "f-c"]


@pytest.mark.long
def test_suspend_resume_and_retry_by_the_commands(fed):
    job = fed.apply(template("t"), flow(step("a"), step("b", "a"), step("c", "b")))
    finish(fed, "f-a")
    running(fed, "f-b")
    fed.cli("suspend", "jf", "f")
    until(lambda: not fed.holders("Job", "f-b"))
    fed.cli("resume", "jf", "f")
    finish(fed, "f-b", 1)
    fed.cli("wait", "jf/f", status=1)
    assert phases(fed, job) == {"a": "Completed", "b": "Failed", "c": "Skipped"}
    fed.cli("retry", "jf", "f")
    finish(fed, "f-b")
    finish(fed, "f-c")
    assert fed.reaches(job, "Completed").run == 2
    assert ran(fed) == ["f-a", "f-b", "f-b", "f-b", "f-c"]
    assert fed.created("f-c")[0] in fed.cli("describe", "jf", "f").stdout


@contextmanager
def serving(pod, port):
    """Answers in a sandbox pod's place, with the `status` of what it gives."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(server.status if self.path == "/ready" else 404)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer((pod["status"]["podIP"], port), Handler) as server:
        server.status = 503
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def port():
    """While it is held, nobody can listen at that port of all addresses."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def test_probes_start_steps_while_their_target_runs(fed, port):
    worker = {"taskName": "worker"}
    probes = {
        "status": {"taskStatusList": [worker | {"phase": "Running"}]},
        "tcp": {"tcpSocketList": [worker | {"port": port}]},
        "http": {"httpGetList": [worker | {"port": port, "path": "/ready"}]},
        "never": {"httpGetList": [worker | {"port": port, "path": "/other"}]},
    }
    clients = [step(name, "server", probe=probe) for name, probe in probes.items()]
    server = step("server", template="server")
    job = fed.apply(template("t", seconds=0), template("server", 2), flow(server, *clients))
    member = running(fed, "f-server")
    first, second = member.pods("f-server")
    with serving(first, port) as one:
        one.status = 200
        until(lambda: "worker-1: connection refused" in steps(fed, job)["http"].message)
        until(lambda: ran(fed) == ["f-server", "f-status"])
        with serving(second, port) as other:
            until(lambda: "worker-1: answered 503" in steps(fed, job)["http"].message)
            until(lambda: ran(fed) == ["f-server", "f-status", "f-tcp"])
            other.status = 200
            until(lambda: fed.created("f-http"))
    finish(fed, "f-server")
    fed.reaches(job, "Failed")  # One probe never passed.
    assert ran(fed) == ["f-http", "f-server", "f-status", "f-tcp"]
    assert phases(fed, job)["never"] == "Skipped"


@pytest.mark.long
def test_a_split_target_is_probed_in_each_cluster_across_restarts(fed, port):
    parts = ["f-server-part-0", "f-server-part-1"]
    server = step("server", template="server", replicas=2, clusterNames=["west", "east"])
    client = step("client", "server", probe={"httpGetList": [{"port": port, "path": "/ready"}]})
    job = fed.apply(template("t"), template("server", 9), flow(server, client))
    members = [running(fed, part) for part in parts]
    assert {member.name for member in members} == {"west", "east"}

    @contextmanager
    def ready(index):
        with ExitStack() as stack:
            for pod in members[index].pods(parts[index]):
                stack.enter_context(serving(pod, port)).status = 200
            yield

    with ready(0):
        until(lambda: f"in {members[1].name}, pod" in steps(fed, job)["client"].message)
    fed.restart("hub", *(f"agent/{member.name}" for member in members))
    fed.settle()
    assert ran(fed) == parts
    with ready(1):
        running(fed, "f-client")
    fed.hub.delete(job)
    until(lambda: not any(member.list("Job") for member in fed.members.values()))
