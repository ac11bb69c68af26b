"""Tests what the hub keeps of failures, and the requests for logs that it refuses."""

import queue
import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from aetcd import rpc

from hyperfed import errors
from hyperfed.registry import VCJOB
from hyperfed.transport import bearer
from hyperfed.v1.gateway_pb2 import AnswerRequest
from hyperfed.v1.logs_pb2 import Failure, LogsRequest
from hyperfed.v1.logs_pb2_grpc import LogServiceStub
from hyperfed_services.gateway.failures import MOST_KEPT, worth_keeping
from hyperfed_services.logs.service import _Reading
from hyperfed_services.runtime.clock import SYSTEM_CLOCK
from hyperfed_services.store.cipher import is_encrypted
from tests.hub import builders as b
from tests.services.objects import config_map, job
from tests.services.store.test_encryption import readable
from tests.support import until


def test_the_very_first_failure_and_the_latest_attempts_are_kept_in_any_order():
    failures = [
        Failure(origin={"child": "c", "attempt": attempt}, finished_at=attempt * 10 + place)
        for attempt in range(1, 21)
        for place in range(3)
    ]
    kept = []
    for failure in failures + random.Random(1).sample(failures, len(failures)):
        kept = kept if failure in kept else worth_keeping([*kept, failure])
    latest = range(22 - MOST_KEPT, 21)
    assert [failure.finished_at for failure in kept] == [10, *(10 * n for n in latest)]


def told(id_, pod, text=b"- boom \xff\n", **fields):
    failure = {"lines": {"pod": pod, "source": pod, "text": text}, "exit_code": 1, **fields}
    return AnswerRequest(answer={"failure": {"id": id_, "failure": failure}})


def test_a_failure_is_stored_once_and_shown_when_its_pod_has_gone(hub, client, member):
    west = member("west").connect(questions=("failures", "logs")).ready()
    standing, parts = west.questions.get(timeout=30), queue.Queue()
    with ThreadPoolExecutor() as pool:
        parts.put(AnswerRequest(question_id=standing.id))
        pool.submit(west.answer, iter(parts.get, None))
        try:
            [stored] = client.apply(job(children=1, pods=2))
            client.wait(stored, condition="Running", timeout=30)
            id_ = west.full_report()[-1].children[0].id
            future = {"workload_uid": id_.workload_uid, "child": id_.child, "attempt": 2}
            for part in (
                told(future, "of no attempt"),
                told(id_, "too long", b"x" * 20_000),
                told(id_, "of no time", finished_at=float("nan")),
                told(id_, "second", finished_at=2),
                told(id_, "second", finished_at=2),
                told(id_, "first", finished_at=1),
            ):
                parts.put(part)
            until(lambda: len(client.failures(stored)) == 2)
            assert [f.source.pod for f in client.failures(stored)] == ["first", "second"]

            lines = pool.submit(list, client.logs(stored, pod="first"))
            question = west.questions.get(timeout=30)
            west.answer([AnswerRequest(question_id=question.id), AnswerRequest(end={})])
            [line] = lines.result()
            assert (line.text, line.kept, line.source.cluster) == ("boom \ufffd", True, "west")
        finally:
            parts.put(None)
    key = f"/hyperfed/failures/{stored.metadata.uid}"
    [record] = hub.on_etcd("Range", rpc.RangeRequest(key=key.encode())).kvs
    assert is_encrypted(record.value)
    assert b"boom" not in readable(record.value)
    assert b"boom" in readable(hub.cipher.decrypt(key, record.value))
    client.delete(stored)
    until(lambda: key not in hub.stored_keys())


def test_a_follower_that_looks_at_a_failure_again_does_not_repeat_it():
    request, scope = LogsRequest(choice={"tail": 1}), SimpleNamespace(runs=list)
    reading = _Reading(None, None, None, scope, request, SYSTEM_CLOCK)
    failures = [Failure(lines={"source": "pod", "text": b"- one\n- two\n"})]
    assert [response.lines.text for response in reading._kept(failures)] == [b"", b"- two\n"]
    assert not list(reading._kept(failures))


@pytest.mark.parametrize("clusters", [("west",), ("west", "east")])
def test_the_copies_of_a_lone_pod_are_told_apart(hub, client, member, clusters):
    for name in clusters:
        member(name)
    everywhere = b.policy(replicaScheduling={"replicaSchedulingType": "Duplicated"})
    stored, _ = client.apply(b.job("lone"), everywhere)
    client.wait(stored, condition="Running", timeout=30)
    request = LogsRequest(kind=VCJOB.key, name="lone")
    call = LogServiceStub(hub.channel).Logs(request, metadata=bearer(client.config.token))
    assert next(call).several == (len(clusters) > 1)
    call.cancel()


def test_what_has_no_logs_says_why(client):
    stored, _ = client.apply(job(), config_map())
    [batch] = client.log_batches(stored)
    assert batch.note == "hyperjob/llm has no pods yet"
    for target, options, said in (
        ("configmap/x", {}, "is no workload"),
        ("hj", {}, "name of the hyperjob is missing"),
        (stored, {"step": "a"}, "is no flow"),
        (stored, {"follow": True, "previous": True}, "can't be followed"),
        (stored, {"container": "a", "all_containers": True}, "not both"),
        (stored, {"tail": -1}, "tail must be a whole number"),
    ):
        with pytest.raises(errors.InvalidError, match=said):
            list(client.logs(target, **options))
