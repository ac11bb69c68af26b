"""The objects that a job refers to are copied to its cluster."""

from base64 import b64decode, b64encode
from functools import partial

import pytest

from tests.e2e.builders import hyperjob, manifest, priority_class, queue
from tests.e2e.member import revision
from tests.support import until

PASSWORD = "open-sesame-7431"
ENCODED = b64encode(PASSWORD.encode()).decode()
MOUNTS = {
    "volumes": [
        {"name": "settings", "configMap": {"name": "settings"}},
        {"name": "login", "secret": {"secretName": "login"}},
    ]
}


def settings(rate="1"):
    return manifest("v1", "ConfigMap", "settings", data={"rate": rate})


def login():
    return manifest("v1", "Secret", "login", stringData={"password": PASSWORD})


def test_they_arrive_first_and_only_where_needed(fed):
    needs = [
        manifest("v1", "Namespace", "research"),
        queue("research", 64),
        priority_class("research", 10),
        manifest("v1", "ServiceAccount", "runner"),
        settings(),
        login(),
    ]
    pod = MOUNTS | {"serviceAccountName": "runner"}
    job = hyperjob("needy", on="east", pod=pod, queue="research", priorityClassName="research")
    stored = fed.hub.apply(*needs, job, namespace="research")[-1]
    fed.running(stored)
    [(_, child)] = fed.jobs_ever()
    places = [(need["kind"], need["metadata"]["name"], "research") for need in needs]
    for place in places:
        assert fed.holders(*place) == {"east"}, place
        # Volcano writes a queue's status later, and admission has already insisted on the queue.
        assert place[0] == "Queue" or revision(fed["east"].get(*place)) < revision(child), place
    fed.hub.delete(stored)
    until(lambda: [place[0] for place in places if fed.holders(*place)] == ["Namespace"])


@pytest.mark.long
def test_they_stay_while_a_job_uses_them_and_follow_one_that_moves(fed):
    def holders():
        return [fed.holders("ConfigMap", "settings"), fed.holders("Secret", "login")]

    leaves = fed.start(settings(), login(), hyperjob("leaves", on="north", pod=MOUNTS))
    moves = fed.start(hyperjob("moves", on=["north", "east"], pod=MOUNTS))
    assert fed.running(moves) == {"moves-g-0": "north"}
    original = fed["north"].get("Secret", "login")
    fed.hub.delete(leaves)
    fed.settle()
    assert holders() == [{"north"}] * 2
    assert fed["north"].get("Secret", "login") == original

    fed.apply(settings(rate="2"))
    until(lambda: fed["north"].get("ConfigMap", "settings")["data"] == {"rate": "2"})
    fed.cli("cluster", "drain", "north")
    assert fed.running(moves) == {"moves-g-0": "east"}
    until(lambda: holders() == [{"east"}] * 2)


@pytest.mark.variant
def test_a_members_own_object_is_never_overwritten_or_deleted(fed):
    theirs = fed["north"].create(settings(rate="theirs"))
    job = fed.apply(settings(), login(), hyperjob("guest", on="north", pod=MOUNTS))
    fed.waiting(job, "ConfigMap default/settings of its own that differs from the hub's")
    assert not fed.jobs_ever()
    opted = settings()
    opted["metadata"]["annotations"] = {"hyperfed.io/use-existing": "true"}
    fed.apply(opted)
    fed.running(job)
    fed.hub.delete(job)
    until(lambda: not fed.holders("Secret", "login"))
    fed.settle()
    assert fed["north"].get("ConfigMap", "settings") == theirs


def test_a_secrets_value_is_in_no_output_and_no_log(fed):
    given = [settings(), login(), hyperjob("private", on="north", pod=MOUNTS)]
    broken = login() | {"data": {"other": PASSWORD + "!"}}
    cli = partial(fed.cli, process=True)  # What libraries write to its streams counts too.
    runs = [
        cli("plan", "-o", "json", given=given),
        cli("apply", "-o", "yaml", given=given),
        cli("apply", given=[broken], status=1),
        cli("get", "secrets", "-o", "json"),
        cli("describe", "secret", "login"),
    ]
    fed.running(fed.hub.get("hj/private"))
    assert b64decode(fed["north"].get("Secret", "login")["data"]["password"]).decode() == PASSWORD
    runs.append(cli("get", "hj", "private", "-o", "yaml"))
    for text in [*(done.stdout + done.stderr for done in runs), *fed.logs().values()]:
        assert PASSWORD not in text
        assert ENCODED not in text
