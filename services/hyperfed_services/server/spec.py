"""Describes a service of the hub, and runs a list of them. The list is in `services.py`."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from hyperfed_services.access.roles import acting_as, system_caller
from hyperfed_services.election.elector import Elector
from hyperfed_services.server.dependencies import Dependencies
from hyperfed_services.settings import PARTS
from hyperfed_services.store.leadership import Leadership

Start = Callable[[Dependencies], AbstractAsyncContextManager[object]]
Work = Coroutine[object, object, object]


class ServiceSpec(NamedTuple):
    name: str
    """It names the service's task, also in the audit log."""
    leader_role: str | None
    """With a role, it runs only while this process leads that role, and starts anew each term."""
    start: Start
    """The service runs inside this context, and the next one starts once it is entered."""
    parts: tuple[str, ...] = PARTS
    """It runs in a process whose `--only` has any of these."""


@asynccontextmanager
async def running(work: Work) -> AsyncIterator[None]:
    """Runs `work` during the block. If it fails, the block fails with it."""
    async with asyncio.TaskGroup() as tasks:
        task = tasks.create_task(work)
        yield
        task.cancel()


def background(work: Callable[[Dependencies], Work]) -> Start:
    """The `start` of a service that is just one task."""
    return lambda deps: running(work(deps))


def leader_roles(specs: Sequence[ServiceSpec]) -> list[str]:
    return list(dict.fromkeys(spec.leader_role for spec in specs if spec.leader_role))


async def start_services(
    specs: Sequence[ServiceSpec], deps: Dependencies, tasks: asyncio.TaskGroup
) -> None:
    """Returns once all that can run has started, and this process knows which roles it leads."""
    specs = [spec for spec in specs if set(spec.parts) & set(deps.settings.services)]
    await _start_in_order([spec for spec in specs if not spec.leader_role], deps, None, tasks)
    for role in leader_roles(specs):
        elector = Elector(deps.store, role, deps.keys.identity, deps.listener.address, deps.clock)
        start_term = partial(_start_in_order, [s for s in specs if s.leader_role == role], deps)
        tasks.create_task(elector.run(start_term), name=role)
        await elector.decided.wait()


async def _start_in_order(
    specs: Sequence[ServiceSpec],
    deps: Dependencies,
    leadership: Leadership | None,
    tasks: asyncio.TaskGroup,
) -> None:
    deps = replace(deps, leadership=leadership)
    for spec in specs:
        started = asyncio.Event()
        tasks.create_task(_run(spec, deps, started), name=spec.name)
        await started.wait()


async def _run(spec: ServiceSpec, deps: Dependencies, started: asyncio.Event) -> None:
    with acting_as(system_caller(spec.name)):
        async with spec.start(deps):
            started.set()
            await asyncio.Future()
