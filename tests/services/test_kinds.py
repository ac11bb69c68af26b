"""Tests kinds other than Volcano's, between a real hub and an agent's stream."""

import signal

import pytest

from hyperfed import errors
from hyperfed.kinds.podgroups import PLUGINS
from hyperfed.v1 import member_pb2
from tests.hub.kinds import SERVED, batch_job, tfjob
from tests.sdk.manifests.kinds import definition, trainer
from tests.services.agents import ScriptedAgent
from tests.services.roaming import hyperfed
from tests.support import until


def test_a_tfjob_waits_for_its_kind_and_a_gang_scheduler_and_runs_with_a_podgroup(client, member):
    west = member("west")
    [job] = client.apply(tfjob(scheduleTimeoutSeconds=30))

    def waits(words):
        waiting = client.get(job).status.waiting
        return waiting and any(words in reason.message for reason in waiting.reasons)

    until(lambda: waits("doesn't serve kubeflow.org/v1/TFJob"))
    west.send(report={"member": {"kinds": SERVED}})
    until(lambda: waits("has no gang scheduler"))
    scheduler = member_pb2.GangScheduler(api_version=PLUGINS, scheduler_name="coscheduler")
    west.send(report={"member": {"kinds": SERVED, "gang_schedulers": [scheduler]}})
    status = client.wait(job, condition="Running", timeout=30).to_dict()["status"]
    assert status["replicaStatuses"] == {"Worker": {"active": 3}, "PS": {"active": 1}}
    [group] = west.companions["job"]
    assert (group["apiVersion"], group["spec"]["minMember"]) == (PLUGINS, 4)
    assert group["spec"]["scheduleTimeoutSeconds"] == 30

    west.finish()
    ended = client.wait(job, timeout=30).status
    assert [condition.type for condition in ended.conditions] == ["Completed", "Succeeded"]
    until(lambda: west.companions["job"] == [])


def test_two_kinds_may_share_a_name(client, member):
    west = member("west")
    west.send(report={"member": {"kinds": SERVED}})
    jobs = client.apply([tfjob(minAvailable=1), batch_job()])
    statuses = [client.wait(job, condition="Running", timeout=30).status for job in jobs]
    assert [status.running for status in statuses] == [4, 2]


@pytest.mark.long
def test_a_defined_kind_outlasts_a_restart_and_a_restore_and_runs_once(own_hub, tmp_path):
    hub, file = own_hub(), tmp_path / "backup"
    west = ScriptedAgent(hub, "west")

    def connect():
        west.connect().ready().send(report={"member": {"kinds": ["example.com/v1/Trainer"]}})

    def running(name):
        return hub.client.wait("trainer", name, condition="Running", timeout=60).status.running

    connect()
    hub.client.apply(definition(count=".spec.workers * 2"), trainer("first"))
    assert running("first") == 4
    hub.stop(signal.SIGKILL)
    hub.start()
    connect()
    assert running("first") == 4

    hub.client.backup(file)
    hub.stop(signal.SIGTERM)
    assert hyperfed("restore", file, "--data-dir", hub.folder, "--force").returncode == 0
    hub.start()
    connect()
    hub.client.apply(trainer("second", workers=1))
    assert (running("first"), running("second")) == (4, 2)
    with pytest.raises(errors.InvalidError, match="in use"):
        hub.client.delete("karta", "trainers")
    west.finish()
    assert hub.client.wait("trainer", "first", timeout=60).status.phase == "Completed"
    assert west.created == ["first", "second"]
    west.close()
