"""Runs the jq expressions of user-defined kinds on a thread, since they may take seconds."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from hyperfed.jsontypes import Json
from hyperfed.queries import NeedsJqError
from hyperfed_agent.core.kinds import generic
from hyperfed_agent.core.kinds.kinds import definable
from hyperfed_agent.core.model import Job, Pod, Ref

T = TypeVar("T")

# Not the loop's own threads, which look up the addresses of the hub and the API server.
_thread = ThreadPoolExecutor(1, thread_name_prefix="jq")


async def _waiting(work: Callable[..., T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(_thread, partial(work, wait=True))


async def with_state(kind: Ref, obj: Json) -> Json:
    """Add the evaluated state to an object of a user-defined kind, so the core needs no jq."""
    if not definable(kind):
        return obj
    try:
        return generic.with_state(kind, obj, wait=False)
    except NeedsJqError:
        return await _waiting(partial(generic.with_state, kind, obj))


async def task_of(job: Job, pod: Pod) -> str:
    return await _waiting(partial(generic.part_for, job, pod))
