"""Tests which pod the agent chooses for a session, and which sessions it refuses."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from hyperfed.v1.inquiry_pb2 import PodChoiceQuestion, SessionQuestion
from hyperfed_agent.core.pods.choice import choose_pod
from hyperfed_agent.queries.sessions import SessionAnswers
from tests.agent.core.test_faults import main, runs, waits
from tests.agent.objects import CREATE, Work

work, other = Work(), Work("other")


@pytest.fixture
def running(bench):
    bench.orders(work.order(CREATE), other.order(CREATE))
    for each, index in ((work, 10), (work, 9), (other, 0)):
        bench.pod(each, index, status=main(runs()))
    return bench


def test_the_first_pod_that_has_not_ended_is_chosen_even_if_it_is_late(running):
    def choose():
        return choose_pod(running.core.view_of(work.key).pods, PodChoiceQuestion())

    running.pod(work, 0, "Succeeded")
    assert (choose().pod, choose().container, choose().several) == ("j-worker-9", "main", True)
    running.pod(work, 1, "Pending", status=main(waits("ErrImagePull")))
    assert "isn't running: pod j-worker-1: ErrImagePull" in choose().obstacle


@pytest.mark.parametrize(
    ("allowed", "pod", "said"),
    [
        ({}, "j-worker-9", "allowExec in the agent's chart, or the agent's flag --allow-exec"),
        ({"exec": True, "namespaces": ("lab",)}, "j-worker-9", "doesn't allow the namespace"),
        ({"exec": True}, "other-worker-0", "the job has no pod other-worker-0"),
        ({"exec": True}, "j-worker-9", "the job has no pod j-worker-9"),
    ],
    ids=["off by default", "another namespace", "another job's pod", "a pod that took the name"],
)
async def test_the_agent_refuses_whatever_the_hub_asks(running, allowed, pod, said):
    async def get(path, params):
        known = running.core.view_of(other.key).pods[0].instance
        return {"items": [{"metadata": {"uid": known}}]}

    async def inputs():
        yield

    running.core.allowance = replace(running.core.allowance, **allowed)
    question = SessionQuestion(id=work.order(CREATE).id, pod=pod, action={"command": ["true"]})
    answers = SessionAnswers(running.core, SimpleNamespace(get=get)).answer(question, inputs())
    [only] = [answer.session async for answer in answers]
    assert said in only.end.trouble
