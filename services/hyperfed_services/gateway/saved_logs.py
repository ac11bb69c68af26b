"""Takes the logs that an agent has saved, and stores them. The agent keeps each until then."""

import asyncio
import logging
from contextlib import aclosing, suppress

from hyperfed.arrays.tasks import TaskId
from hyperfed.errors import UnavailableError
from hyperfed.logs import SAVED_BYTES, SAVED_LINES
from hyperfed.v1.inquiry_pb2 import Question, SavedLog, SavedLogsQuestion
from hyperfed.v1.logs_pb2 import LogOrigin
from hyperfed_services.gateway.failures import child_name
from hyperfed_services.gateway.queries import AgentQueries
from hyperfed_services.runtime.clock import Clock
from hyperfed_services.saved_logs.entries import Entry
from hyperfed_services.saved_logs.store import LogStore
from hyperfed_services.store.etcd import StoreFullError
from hyperfed_services.store.listers import Listers

log = logging.getLogger(__name__)

_LARGEST = SAVED_BYTES + (4 << 10)
_MOST_AT_ONCE = 500
_PAUSE_SECONDS, _RETRY_SECONDS = 0.02, 2


async def collect_logs(
    store: LogStore | None, listers: Listers, cluster: str, queries: AgentQueries, clock: Clock
) -> None:
    receipt, logged = "", ""
    while True:
        question = SavedLogsQuestion(receipt=receipt, declined=not store)
        try:
            async with aclosing(queries.ask(Question(saved_logs=question))) as answers:
                answer = await anext(answers, None)
                await anext(answers, None)
            if not store:
                await asyncio.Future()  # The first task to return ends the stream.
            elif answer:
                logs = answer.saved_logs.logs[:_MOST_AT_ONCE]
                taken = (_taken(store, listers, cluster, saved) for saved in logs)
                await store.write(list(filter(None, taken)))
                receipt, logged = answer.saved_logs.receipt, ""
            await clock.sleep(_PAUSE_SECONDS)
        except (UnavailableError, StoreFullError) as error:
            if str(error) != logged and store:
                log.info("no logs of %s are saved for now: %s", cluster, logged := str(error))
            await clock.sleep(_RETRY_SECONDS)


def _taken(
    store: LogStore, listers: Listers, cluster: str, saved: SavedLog
) -> tuple[str, Entry, SavedLog] | None:
    """Returns the log with its owner and its entry, unless it is faulty or its job is gone."""
    uid, task = saved.id.workload_uid, None
    if saved.ByteSize() > _LARGEST or saved.lines.text.count(b"\n") > SAVED_LINES:
        return None
    if job := listers.workloads.get(uid):
        name, task = child_name(listers, cluster, saved.id), job.array_task
    else:
        # A task or a step may have been removed, and only who had it knows its UID.
        name = saved.origin.child
        with suppress(ValueError):
            task = TaskId.read(saved.array_task)
    owner = task.array_uid if task else uid
    if task and not (task.uid == uid and task.run > 0 and 0 <= task.run | task.number < 2**31):
        return None
    if not (
        name and store.owners.namespace_of(owner) and (task is None) != (owner in listers.arrays)
    ):
        return None
    index = task.number if task else None
    saved.origin.CopyFrom(
        LogOrigin(child=name, attempt=saved.id.attempt, cluster=cluster, index=index)
    )
    if saved.rank not in (SavedLog.RANK_FAILED, SavedLog.RANK_FIRST):
        saved.rank = SavedLog.RANK_OTHER
    return owner, Entry.of(saved, task.run if task else 0), saved
