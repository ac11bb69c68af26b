"""Stores a few container failures for each workload, each with its last lines of output."""

import logging
from collections.abc import Iterable
from contextlib import aclosing, suppress

from google.protobuf.json_format import MessageToDict, ParseDict

from hyperfed.errors import UnavailableError
from hyperfed.v1.inquiry_pb2 import FailureAnswer, FailuresQuestion, Question
from hyperfed.v1.logs_pb2 import Failure, LogOrigin
from hyperfed.v1.member_pb2 import AttemptId
from hyperfed_services.gateway.queries import AgentQueries
from hyperfed_services.runtime.clock import Clock
from hyperfed_services.store import format as fmt
from hyperfed_services.store.etcd import StoreFullError, Txn
from hyperfed_services.store.listers import Listers
from hyperfed_services.store.writer import StoreWriter

log = logging.getLogger(__name__)

MOST_KEPT = 8
_LARGEST = 12 << 10
_RETRY_SECONDS = 2
_SWEEP_SECONDS = 2


def failures_of(listers: Listers, uid: str) -> list[Failure]:
    """The earliest first."""
    stored = listers.failures.get(uid, {}).get("failures", ())
    return [ParseDict(entry, Failure(), ignore_unknown_fields=True) for entry in stored]


def identity(failure: Failure) -> tuple[str, int]:
    return failure.lines.source, failure.restarts


def _time(failure: Failure) -> tuple[float, float]:
    return failure.finished_at, failure.seen_at


def worth_keeping(failures: Iterable[Failure]) -> list[Failure]:
    """Chooses which failures to keep.

    The very first comes first, then each attempt's first, then its second. Later attempts win ties.
    """
    ordered = sorted(failures, key=_time)
    attempts: dict[tuple[str, int], list[Failure]] = {}
    for failure in ordered:
        attempts.setdefault((failure.origin.child, failure.origin.attempt), []).append(failure)
    ranked = [
        ((failure is not ordered[0], place, -attempt, age), failure)
        for age, ((_, attempt), own) in enumerate(attempts.items())
        for place, failure in enumerate(own)
    ]
    ranked.sort(key=lambda entry: entry[0])
    return sorted((failure for _, failure in ranked[:MOST_KEPT]), key=_time)


async def collect(store: StoreWriter, cluster: str, queries: AgentQueries, clock: Clock) -> None:
    """Stores the failures that an agent reports. It repeats them all after a reconnect."""
    while True:
        try:
            async with aclosing(queries.ask(Question(failures=FailuresQuestion()))) as answers:
                async for answer in answers:
                    await _store(store, cluster, answer.failure)
        except (UnavailableError, StoreFullError) as error:
            log.debug("no failures from %s for now: %s", cluster, error)
        await clock.sleep(_RETRY_SECONDS)


async def _store(store: StoreWriter, cluster: str, answer: FailureAnswer) -> None:
    uid, new = answer.id.workload_uid, answer.failure
    key = fmt.key(fmt.FAILURES, uid)
    if new.ByteSize() > _LARGEST or not all(0 <= at < 2**35 for at in _time(new)):
        return
    while uid in store.listers.workloads and (
        name := child_name(store.listers, cluster, answer.id)
    ):
        new.origin.CopyFrom(LogOrigin(child=name, attempt=answer.id.attempt, cluster=cluster))
        before = failures_of(store.listers, uid)
        if identity(new) in map(identity, before):
            return
        if (after := worth_keeping([*before, new])) == before:
            return
        value = fmt.encode({"failures": [MessageToDict(failure) for failure in after]})
        if (await store.commit(Txn({key: value}, {key: store.listers.revision_of(key)}))).done:
            return


def child_name(listers: Listers, cluster: str, id_: AttemptId) -> str:
    """Returns "" if the attempt is another cluster's. For old attempts that isn't known."""
    if not (placement := listers.placements.get(id_.workload_uid)):
        return ""
    for stone in placement.tombstones:
        if (stone.key, stone.attempt) == (id_.child, id_.attempt):
            return stone.name if stone.cluster == cluster else ""
    if child := placement.children.get(id_.child):
        present = (child.attempt, child.cluster) == (id_.attempt, cluster)
        return child.name if present or id_.attempt < child.attempt else ""
    # An open group's children are dropped when it is laid out afresh.
    return id_.child[:253] if id_.attempt <= placement.spent_attempts else ""


async def sweep(store: StoreWriter, clock: Clock) -> None:
    """Deletes the failures of workloads that are gone."""
    while True:
        with suppress(UnavailableError):
            for uid in [
                uid for uid in store.listers.failures if uid not in store.listers.workloads
            ]:
                await store.etcd.delete(fmt.key(fmt.FAILURES, uid))
        await clock.sleep(_SWEEP_SECONDS)
