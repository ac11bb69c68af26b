"""Tests `get pods`, `get events`, and commands that take a pod's name, on real members."""

import json
import subprocess
from dataclasses import replace

import pytest

from hyperfed import Client
from tests.e2e.builders import vcjob
from tests.e2e.command import HYPERFED
from tests.e2e.test_logs import EAST, STARTED, WEST, split
from tests.support import until


def rows(fed, line, **options):
    return [row.split() for row in fed.cli(*line.split(), **options).stdout.splitlines()]


def test_pods_and_events_are_listed_across_clusters(fed):
    other = vcjob("other", each=1)
    other["metadata"]["labels"] = {"team": "vision"}
    other = fed.apply(other)
    job = fed.start(split())
    fed.running(other)
    head, west, *rest = rows(fed, "get po")
    assert head == ["NAME", "READY", "STATUS", "RESTARTS", "AGE", "JOB", "CLUSTER"]
    assert west[:4] + west[5:] == [WEST, "1/1", "Running", "0", "hyperjob/llm", "west"]
    assert [row[0] for row in rest] == [EAST, "other-worker-0"]
    assert rows(fed, "get pods -A -l team=vision -o name") == [["pod/other-worker-0"]]
    assert rows(fed, "get pods --for llm -o jsonpath={.items[*].metadata.name}") == [[WEST, EAST]]
    assert rows(fed, f"get pod/{EAST} -o jsonpath={{.status.phase}}") == [["Running"]]
    [actual] = fed["east"].pods("llm-b-0")
    [wide] = rows(fed, "get pods --cluster east --for hj/llm -o wide --no-headers")
    assert wide[7:9] == [actual["status"]["podIP"], actual["spec"]["nodeName"]]
    limited = fed.cli("get", "pods", "--limit", "2", "-o", "name")
    assert (len(limited.stdout.split()), "more than these 2 pods" in limited.stderr) == (2, True)
    assert "has a pod nope" in fed.cli("get", "pod", "nope", status=1).stderr
    assert "No pods found in namespace empty" in fed.cli("get", "pods", "-n", "empty").stderr
    assert ["Node:", wide[8]] in rows(fed, f"describe pod {EAST}")
    assert fed.cli("logs", EAST).stdout == f"{STARTED}\n"

    token = fed.hub.create_token("outsider", {"elsewhere": "viewer"}).secret
    with Client(replace(fed.hub.config, token=token)) as outsider:
        assert not outsider.pods(all_namespaces=True).items
        assert not outsider.events(all_namespaces=True).items
    fed.hub.revoke_token("outsider")

    fed.hub.suspend(job)
    until(lambda: not fed.hub.pods(job).items)
    assert fed.cli("logs", EAST).stdout.startswith(f"{STARTED}\n")
    events = json.loads(fed.cli("events", "--for", "hj/llm", "-o", "json").stdout)["items"]
    assert [each["reason"] for each in events] == [each.reason for each in fed.status(job).events]
    every = fed.hub.events().items
    assert {event.job for event in every} == {"hyperjob/llm", "vcjob/other"}
    assert rows(fed, "get ev --limit 1 -o name") == [[f"event/{every[-1].name}"]]
    assert every[-1].object == events[-1]


@pytest.mark.long
def test_a_watch_shows_changes_and_an_absent_cluster_is_named(fed):
    job = fed.start(split())
    words = [*HYPERFED, "--config", str(fed.box.config), "get", "--no-headers", "-w"]
    with (
        subprocess.Popen([*words, "pods"], stdout=subprocess.PIPE, text=True) as pods,
        subprocess.Popen([*words, "events"], stdout=subprocess.PIPE, text=True) as events,
    ):
        try:
            assert [pods.stdout.readline().split()[0] for _ in range(2)] == [WEST, EAST]
            fed.box.kill("agent/west")
            until(lambda: fed.hub.pods().missing)
            done = fed.cli("get", "pods", "-o", "name", status=1)
            assert done.stdout == f"pod/{EAST}\n"
            assert "the agent of west" in done.stderr
            fed.hub.suspend(job)
            assert next(line for line in pods.stdout if "Deleted" in line).startswith(EAST)
            reasons = [event.reason for event in fed.status(job).events]
            assert [events.stdout.readline().split()[2] for _ in reasons] == reasons
        finally:
            pods.kill()
            events.kill()
