"""Tests a stored workload's tree, and the questions that fetch its pods from the agents."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from hyperfed import errors
from hyperfed.transport import bearer
from hyperfed.v1 import inquiry_pb2 as pb
from hyperfed.v1.gateway_pb2 import AnswerRequest, Report
from hyperfed.v1.inquiry_pb2_grpc import InquiryServiceStub
from tests.services.objects import config_map, job
from tests.services.roaming import hubs, quorum, roamer  # noqa: F401
from tests.support import until

# ruff: noqa: F811

END = AnswerRequest(end={})


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as pool:
        yield pool


def start(client, children=1, pods=2):
    [stored] = client.apply(job(children=children, pods=pods))

    def runs():
        tree = client.tree(stored)
        return tree.ready == children * pods and tree.status == ("Running",)

    until(runs)
    return stored


def jobs(tree):
    return {node.cluster: node for node in tree.children[0].children}


def parts(question, task, *names):
    """The opening of an answer, and a part for each pod. Only the first pod is ready."""
    yield AnswerRequest(question_id=question.id)
    for name in names:
        pod = pb.Pod(name=name, task=task, phase="Running", ready=name == names[0], node="n")
        yield AnswerRequest(answer={"pods": {"id": question.pods.attempts[0], "pods": [pod]}})


def asked(agent):
    return agent.questions.get(timeout=30)


def task_of(client, stored):
    return next(node.part for node in client.tree(stored).walk() if node.part)


def test_counts_come_from_reports_and_pods_from_each_cluster(client, member, pool):
    west, east = member("west"), member("east")
    stored = start(client, children=2)
    tree = client.tree("hj/llm")
    assert (tree.kind, tree.cluster, tree.totals.min["nvidia.com/gpu"]) == ("HyperJob", "", 32_000)
    for cluster in ("west", "east"):
        [part] = jobs(tree)[cluster].children
        assert (part.cluster, part.ready, part.pod_list) == (cluster, 2, None)
    assert west.questions.empty()

    answer = pool.submit(client.tree, stored, pods=True)
    west.answer([*parts(asked(west), part.part, "w-10", "w-9"), END])
    east.answer([*parts(asked(east), "sidekick", "extra"), END])
    tree = answer.result()
    pods = jobs(tree)["west"].children[0].pod_list
    assert [(p.name, p.ready, p.node, p.cluster) for p in pods] == [
        ("w-9", False, "n", "west"),
        ("w-10", True, "n", "west"),
    ]
    assert [pod.name for pod in jobs(tree)["east"].pod_list] == ["extra"]
    assert (tree.ready, tree.note) == (2, "")


def test_faulty_pods_are_not_ready(client, member):
    west = member("west")
    stored = start(client)
    [child] = west.full_report()[-1].children
    [task] = child.tasks
    for running, pending in ((2, 0), (1, 1)):
        task.running, task.pending, task.faulty = running, pending, 1
        west.send(report=Report(children=[child]))
        until(lambda n=running: client.get(stored).status.children[0].running == n)
        until(lambda: client.tree(stored).ready == 1)


def test_a_waiting_job_says_why_and_asks_nobody(client, member):
    west = member("west")
    [stored] = client.apply(job(children=2, pods=3))
    why = until(lambda: (w := client.get(stored).status.waiting) and w.reasons and w.message)
    tree = client.tree(stored, pods=True)
    assert (tree.status, tree.ready, tree.note) == (("Initializing",), 0, why)
    assert [(n.cluster, n.totals.pods.now) for n in tree.children[0].children] == [("", 3)] * 2
    assert west.questions.empty()


def test_what_has_no_tree_is_refused(client):
    [stored] = client.apply(config_map())
    with pytest.raises(errors.InvalidError, match="a configmap is no workload"):
        client.tree(stored)
    with pytest.raises(errors.NotFoundError, match="no hyperjob llm in namespace other"):
        client.tree("hyperjob", "llm", namespace="other")
    with pytest.raises(errors.InvalidError, match="name of the hyperjob is missing"):
        client.tree("hyperjob")


def test_an_answer_that_is_not_whole_says_why_and_keeps_the_counts(client, member, pool):
    west = member("west")
    stored = start(client)

    def note(answer):
        node = jobs(answer.result())["west"]
        assert not any(part.pod_list for part in node.walk())
        return node.note

    answer = pool.submit(client.tree, stored, pods=True)
    west.answer([*parts(asked(west), "t", "a"), AnswerRequest(end={"trouble": "forbidden"})])
    assert note(answer) == "no pods: the agent of west can't answer: forbidden"
    assert answer.result().ready == 2

    answer = pool.submit(client.tree, stored, pods=True)
    with pytest.raises(grpc.RpcError, match="closes with `end`"):
        west.answer(parts(asked(west), "t", "a"))
    assert note(answer) == "no pods: the agent of west broke off its answer"

    answer = pool.submit(client.tree, stored, pods=True)
    west.answer([*parts(asked(west), "t"), END])
    assert note(answer) == "no pods: the agent of west doesn't know it"

    answer = pool.submit(client.tree, stored, pods=True)
    asked(west)
    west.close()
    assert note(answer) == "no pods: the agent of west has disconnected"

    west.connect(questions=()).ready()
    assert "too old to tell of pods" in note(pool.submit(client.tree, stored, pods=True))


def test_a_cluster_that_is_away_has_no_count_and_says_so(client, member, pool):
    west, east = member("west"), member("east")
    stored = start(client, children=2)
    task = task_of(client, stored)
    east.close()
    until(lambda: client.get("cluster", "east").status.phase != "Ready")
    answer = pool.submit(client.tree, stored, pods=True)
    west.answer([*parts(asked(west), task, "a"), END])
    tree = answer.result()
    assert (tree.ready, tree.note) == (1, "the ready count leaves out east")
    away = jobs(tree)["east"]
    assert (away.ready, away.status) == (None, ("Undefined",))
    assert away.note == (
        "east isn't reporting; this was last Running; no pods: the agent of east isn't connected"
    )


def test_only_the_asked_agent_answers_and_a_slow_answer_holds_up_no_report(
    hub, client, member, pool
):
    west = member("west")
    stored = start(client)
    task, east = task_of(client, stored), member("east")
    answer = pool.submit(client.tree, stored, pods=True)
    question, go_on = asked(west), threading.Event()
    with pytest.raises(grpc.RpcError) as refusal:
        east.answer([*parts(question, task, "other"), END])
    assert refusal.value.code() is grpc.StatusCode.NOT_FOUND

    def slowly():
        yield from parts(question, task, "a")
        go_on.wait(30)
        yield END

    pool.submit(west.answer, slowly())
    west.finish()
    client.wait(stored, timeout=10)
    assert not answer.done()
    go_on.set()
    assert [pod.name for pod in jobs(answer.result())["west"].children[0].pod_list] == ["a"]

    request = pb.AskRequest(cluster="west", question={"pods": {}})
    for token in (hub.config.token, east.credential):
        with pytest.raises(grpc.RpcError) as refusal:
            next(InquiryServiceStub(hub.channel).Ask(request, metadata=bearer(token)))
        assert refusal.value.code() is grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.long
def test_split_services_find_the_gateway_and_name_what_is_silent(hubs, roamer, pool):
    roles = ("api", "controller", "aggregator", "gateway", "gateway")
    launched = [hubs.add("--only", role).launch() for role in roles]
    api, _, aggregator, first, second = (hub.start() for hub in launched)
    first.client = second.client = client = api.client
    west = roamer(first, "west").connect().ready()
    stored = start(client)
    task = task_of(client, stored)

    def listed():
        answer = pool.submit(client.tree, stored, pods=True)
        west.answer([*parts(asked(west), task, "a"), END])
        return [pod.name for pod in jobs(answer.result())["west"].children[0].pod_list]

    assert listed() == ["a"]
    west.move_to(second, report=True).ready()
    until(lambda: client.tree(stored).ready == 2)
    assert listed() == ["a"]

    silent = jobs(client.tree(stored, pods=True))["west"]
    assert (silent.ready, silent.note) == (2, "no pods: the agent of west was silent for 3 s")
    with pytest.raises(grpc.RpcError, match="no such question"):
        west.answer([*parts(asked(west), task, "late"), END])

    aggregator.kill()
    tree = client.tree(stored)
    assert tree.ready is None
    assert jobs(tree)["west"].note.startswith("no counts: ")
    assert listed() == ["a"]
