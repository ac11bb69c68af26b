"""The failures that are stored for a workload: a few, each with its container's last lines."""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import aclosing, suppress

from google.protobuf.json_format import MessageToDict, ParseDict

from hyperfed.errors import UnavailableError
from hyperfed.v1.inquiry_pb2 import FailureAnswer, FailuresQuestion, Question
from hyperfed.v1.logs_pb2 import Failure, LogOrigin
from hyperfed_services.gateway.queries import AgentQueries
from hyperfed_services.store import format as fmt
from hyperfed_services.store.etcd import StoreFullError, Txn
from hyperfed_services.store.mirror import Mirror

log = logging.getLogger(__name__)

MOST_KEPT = 8
_LARGEST = 12 << 10
_RETRY_SECONDS = 2
_SWEEP_SECONDS = 2


def failures_of(mirror: Mirror, uid: str) -> list[Failure]:
    """The earliest first."""
    stored = mirror.plain[fmt.FAILURES].get(uid, {}).get("failures", ())
    return [ParseDict(entry, Failure(), ignore_unknown_fields=True) for entry in stored]


def identity(failure: Failure) -> tuple[str, int]:
    return failure.lines.source, failure.restarts


def _time(failure: Failure) -> tuple[float, float]:
    return failure.finished_at, failure.seen_at


def worth_keeping(failures: Iterable[Failure]) -> list[Failure]:
    """The very first, then each attempt's first, then its second; the latest attempts' before."""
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


async def collect(mirror: Mirror, cluster: str, queries: AgentQueries) -> None:
    """Store what an agent tells, for as long as its stream lasts. Asked again, it tells all."""
    while True:
        try:
            async with aclosing(queries.ask(Question(failures=FailuresQuestion()))) as answers:
                async for answer in answers:
                    await _store(mirror, cluster, answer.failure)
        except (UnavailableError, StoreFullError) as error:
            log.debug("no failures from %s for now: %s", cluster, error)
        await asyncio.sleep(_RETRY_SECONDS)


async def _store(mirror: Mirror, cluster: str, answer: FailureAnswer) -> None:
    uid, new = answer.id.workload_uid, answer.failure
    key = fmt.key(fmt.FAILURES, uid)
    if new.ByteSize() > _LARGEST or not all(0 <= at < 2**35 for at in _time(new)):
        return
    while uid in mirror.workloads and (name := _child_name(mirror, cluster, answer)):
        new.origin.CopyFrom(LogOrigin(child=name, attempt=answer.id.attempt, cluster=cluster))
        before = failures_of(mirror, uid)
        if identity(new) in map(identity, before):
            return
        if (after := worth_keeping([*before, new])) == before:
            return
        value = fmt.encode({"failures": [MessageToDict(failure) for failure in after]})
        if (await mirror.commit(Txn({key: value}, {key: mirror.revision_of(key)}))).done:
            return


def _child_name(mirror: Mirror, cluster: str, answer: FailureAnswer) -> str:
    """Empty if the attempt isn't this cluster's to tell of. Where earlier ones ran isn't stored."""
    id_ = answer.id
    if not (placement := mirror.placements.get(id_.workload_uid)):
        return ""
    for stone in placement.tombstones:
        if (stone.key, stone.attempt) == (id_.child, id_.attempt):
            return stone.name if stone.cluster == cluster else ""
    if child := placement.children.get(id_.child):
        present = (child.attempt, child.cluster) == (id_.attempt, cluster)
        return child.name if present or id_.attempt < child.attempt else ""
    # An open group's children are dropped when it is laid out afresh.
    return id_.child[:253] if id_.attempt <= placement.spent_attempts else ""


async def sweep(mirror: Mirror) -> None:
    """A workload's failures go after it."""
    while True:
        with suppress(UnavailableError):
            for uid in [uid for uid in mirror.plain[fmt.FAILURES] if uid not in mirror.workloads]:
                await mirror.etcd.delete(fmt.key(fmt.FAILURES, uid))
        await asyncio.sleep(_SWEEP_SECONDS)
