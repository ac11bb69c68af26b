"""Tests the hub's part of exec, with an agent that the test plays."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from hyperfed import errors
from hyperfed.v1.gateway_pb2 import AnswerRequest
from hyperfed.v1.inquiry_pb2 import Question
from hyperfed.v1.session_pb2 import SessionInput
from hyperfed_services.gateway.queries import MOST_SESSIONS, AgentQueries
from hyperfed_services.runtime.clock import SYSTEM_CLOCK
from tests.services.objects import job

CHOSEN = {"pod_choice": {"pod": "p", "container": "main"}}


def started(client, member, questions=("pod_choice", "session"), **options):
    west = member("west").connect(questions=questions).ready()
    client.wait(client.apply(job(**options))[0], condition="Running", timeout=30)
    return west


def answer(agent, *parts, whole=True):
    question = agent.questions.get(timeout=30)
    requests = [AnswerRequest(question_id=question.id), *(AnswerRequest(answer=p) for p in parts)]
    ThreadPoolExecutor().submit(agent.answer, requests + [AnswerRequest(end={})] * whole)
    return question


def test_a_job_that_waits_says_why(client, member):
    member("west")
    client.apply(job(pods=9))
    with pytest.raises(errors.NotFoundError, match=r"llm has no running pod; it is Pending: ."):
        client.find_pod("hj/llm")


def test_an_old_agent_is_named(client, member):
    started(client, member, questions=("pods",))
    with pytest.raises(errors.UnavailableError, match=r"^the agent of west is too old for exec"):
        client.find_pod("hj/llm")


@pytest.mark.parametrize("whole", [True, False])
def test_an_answer_without_an_exit_code_is_an_error(client, member, whole):
    west = started(client, member, children=2)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(client.exec, "hj/llm", command=["true"])
        first = answer(west, CHOSEN).pod_choice.id
        session = answer(west, {"session": {"started": True}}, whole=whole).session
        with pytest.raises(errors.HyperfedError, match="the agent of west broke off"):
            running.result()
    assert (session.id, session.pod, first.child[-1]) == (first, "p", "0")


async def test_sessions_have_a_limit_of_their_own_and_input_goes_out_in_bounded_turns():
    queries, inputs = AgentQueries("west", ["session", "pods"], SYSTEM_CLOCK), asyncio.Queue()
    session = Question(session={})
    asked = [queries.ask(session, inputs) for _ in range(MOST_SESSIONS)]
    asked.append(queries.ask(Question(pods={})))
    waiting = [asyncio.ensure_future(anext(each)) for each in asked]
    sent = [await queries.next_question() for _ in asked]
    with pytest.raises(errors.UnavailableError, match=f"{MOST_SESSIONS} sessions open"):
        await anext(queries.ask(session, inputs))
    for _ in range(20):
        inputs.put_nowait(SessionInput(data=bytes(64 << 10)))
    assert len([given async for given in queries.input_of(sent[0].id)]) == 16
    queries.close()
    await asyncio.gather(*waiting, return_exceptions=True)
