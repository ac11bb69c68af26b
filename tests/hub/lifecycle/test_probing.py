"""Tests what the hub makes of the members' reports on a probe."""

from dataclasses import replace

import pytest

from hyperfed import marks
from hyperfed.flows import Probe, write_probes
from hyperfed_hub.flows.context import Job
from hyperfed_hub.lifecycle import probing
from hyperfed_hub.model.reports import TaskReport
from hyperfed_services.wire import agent_messages
from tests.hub.builders import gang, job, override, task, vcjob
from tests.hub.world import World

HTTP = Probe("http", port=80, path="/")
RUNNING, SUCCEEDED = Probe("status", phase="Running"), Probe("status", phase="Succeeded")


class Probed(World):
    """Its `job` is a flow's step that later steps have probes for."""

    def __init__(self, probes, *objects, **clusters):
        self._probes = probes
        super().__init__(*objects, **clusters)

    def checked(self, obj):
        obj = super().checked(obj)
        if obj["metadata"]["name"] == "job":
            notes = {marks.FLOW: "default.flow", marks.PROBES: write_probes(self._probes)}
            obj["metadata"]["annotations"] = notes
        return obj

    def answer(self, cluster, why=""):
        member = self.members[cluster]
        plain = type(member)._report_on
        member._report_on = lambda *job: replace(plain(member, *job), probes={HTTP.id: why})
        self.settle()

    def why_not_passed(self, probe):
        return probing.why_not_passed(probe, self.placement(), self.status())


def test_every_part_of_a_split_step_must_pass():
    world = Probed([HTTP, RUNNING], gang(), a=1, b=1)
    assert world.why_not_passed(RUNNING) == ""
    assert world.why_not_passed(HTTP) == "in a, the agent has reported no answer"
    world.answer("a")
    world.answer("b", "pod p: answered 503")
    assert world.why_not_passed(HTTP) == "in b, pod p: answered 503"
    world.answer("b")
    assert world.why_not_passed(HTTP) == ""


def test_a_job_that_waits_passes_nothing():
    world = Probed([RUNNING], job(pods=2), a=1)
    assert world.why_not_passed(RUNNING) == "its job waits to be placed"


def test_a_status_probe_counts_the_pods_of_its_task_alone():
    probe = Probe("status", "load", phase="Succeeded")
    spec = vcjob(task(name="load", replicas=2), task(name="serve", replicas=1), name="job")
    world = Probed([probe, SUCCEEDED], spec, a=4)
    [(member, id_)] = world.attempts()
    member.jobs[id_].tasks["load"] = TaskReport("load", running=1, bound=1, succeeded=1)
    world.settle()
    assert world.why_not_passed(probe) == "in a, 1 of 2 pods of task load have reached Succeeded"
    member.jobs[id_].tasks["load"] = TaskReport("load", succeeded=2)
    world.settle()
    assert world.why_not_passed(probe) == ""
    assert (
        world.why_not_passed(SUCCEEDED) == "in a, 0 of 1 pods of task serve have reached Succeeded"
    )


def test_a_pass_outlasts_the_agent_but_not_the_attempt():
    world = Probed([HTTP], job(), a=1)
    world.answer("a")
    passing = world.status()
    world.answer("a", "pod p: connection refused")
    assert world.why_not_passed(HTTP) == ""
    [(member, id_)] = world.attempts()
    member.delete(id_)
    world.settle()
    assert probing.why_not_passed(HTTP, world.placement(), passing)
    assert world.why_not_passed(HTTP) == "in a, pod p: connection refused"


@pytest.mark.parametrize(
    ("why", "phase", "passing"),
    [
        ("", "Completed", [HTTP, RUNNING, SUCCEEDED]),
        ("pod p: answered 503", "Completed", [RUNNING, SUCCEEDED]),
        ("", "Failed", []),
    ],
)
def test_the_end_of_a_job_is_judged_without_its_status(why, phase, passing):
    probes = [HTTP, RUNNING, SUCCEEDED]
    world = Probed(probes, job(), a=1)
    world.answer("a", why)
    world.finish(phase=phase)
    assert [p for p in probes if not probing.why_not_passed(p, world.placement(), {})] == passing


def test_an_override_can_neither_drop_nor_change_the_probes():
    change = {"operator": "add", "value": {marks.PROBES: "nonsense", "team": "x"}}
    world = Probed([HTTP, RUNNING], override(annotationsOverrider=[change]), job(), a=1)
    assert world.manifests()["a"]["metadata"]["annotations"]["team"] == "x"
    [sent] = agent_messages.assignment(*world.orders("a"), world.state.catalog).probes
    assert (sent.id, sent.port, sent.path) == (HTTP.id, 80, "/")


def test_a_step_counts_the_pods_of_each_task_also_after_its_end():
    spec = vcjob(task(name="load", replicas=2), task(name="serve", replicas=1), name="job")
    world = Probed([], spec, a=4)
    [(member, id_)] = world.attempts()
    member.jobs[id_].tasks["load"] = TaskReport("load", running=1, bound=1, succeeded=1)
    world.settle()
    running = world.status()
    pods = {"load": {"Running": 1, "Succeeded": 1}, "serve": {"Running": 1}}
    assert Job(spec, world.placement(), running).pods == pods
    member.jobs[id_].tasks["load"] = TaskReport("load", succeeded=2)
    world.finish(phase="Failed")
    for status in (running, world.status()):
        pods = Job(spec, world.placement(), status).pods
        assert pods == {"load": {"Succeeded": 2}, "serve": {"Failed": 1}}
