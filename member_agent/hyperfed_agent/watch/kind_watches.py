"""Starts a watch for each workload kind other than Volcano's Job, once that kind is needed."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from hyperfed import marks
from hyperfed.jitter import jittered
from hyperfed.jsontypes import Json
from hyperfed.kube import Informer, KubeClient, KubeError
from hyperfed_agent import expressions
from hyperfed_agent.core import ownership
from hyperfed_agent.core.kinds import vcjob
from hyperfed_agent.core.kinds.kinds import read_job, runnable
from hyperfed_agent.core.model import Job, Ref, Verdict, delayed, rejected
from hyperfed_agent.core.state.index import LISTING, WATCHED
from hyperfed_agent.driver import Driver
from hyperfed_agent.paths import path_of
from hyperfed_agent.watch.discovery import Discovery

log = logging.getLogger(__name__)

REFRESH_SECONDS = 10
_SURVEY_SECONDS = 10


class KindWatches:
    """A kind is needed if an order or the journal names it, or the member holds a job of ours.

    The last is what lets an agent with no journal and no hub find its jobs, and fence them.
    """

    def __init__(self, client: KubeClient, driver: Driver, on_status: Callable[[], None]) -> None:
        self._client = client
        self._driver = driver
        self._on_status = on_status
        self._discovery = Discovery(client)
        self._informers: dict[Ref, tuple[Informer[Job | None], asyncio.Task[None]]] = {}
        self._surveyed: set[Ref] = {vcjob.TYPE}
        self._missing: set[Ref] = set()
        self._slots = asyncio.Semaphore(8)
        self._looked = False
        self.synced = False
        """The kinds that were needed at the start have been listed, or have failed to be."""
        self.trouble = ""

    @property
    def served(self) -> list[Ref]:
        return sorted(self._discovery.plurals)

    async def run(self) -> None:
        failures, wanted = 0, self._driver.kind_wanted
        async with asyncio.TaskGroup() as tasks:
            while True:
                wanted.clear()
                try:
                    await self._refresh(tasks)
                    failures, self.trouble = 0, ""
                except KubeError as error:
                    failures, self.trouble = failures + 1, error.message
                self._publish()
                if failures:
                    await asyncio.sleep(jittered(failures, 0.1, 3))
                    continue
                with suppress(TimeoutError):
                    async with asyncio.timeout(REFRESH_SECONDS):
                        await wanted.wait()

    async def _refresh(self, tasks: asyncio.TaskGroup) -> None:
        core, discovery = self._driver.core, self._discovery
        needed = core.kinds
        await discovery.refresh(needed - self._informers.keys())
        self._driver.plurals |= discovery.plurals
        fresh = [k for k in discovery.plurals if k not in self._surveyed and runnable(k)]
        holding = await asyncio.gather(*map(self._holds_ours, fresh))
        needed |= {kind for kind, holds in zip(fresh, holding, strict=True) if holds}
        for kind, (informer, task) in list(self._informers.items()):
            informer.path = self._path(kind)
            if kind not in needed and not informer.synced.is_set() and informer.trouble:
                task.cancel()
                del self._informers[kind]
                core.kind_changed(kind, None)
        # Otherwise a kind that is installed later would be refused on this old finding.
        for kind in self._missing - needed:
            core.kind_changed(kind, None)
        self._missing = needed - self._informers.keys() - discovery.plurals.keys()
        for kind in needed - self._informers.keys():
            if kind in discovery.plurals:
                informer = self._informer(kind)
                task = tasks.create_task(informer.run(), name=f"watch {informer.path}")
                self._informers[kind] = informer, task
            elif discovery.knows(kind):
                core.kind_changed(kind, _not_served(kind))
            else:
                message = f"the cluster doesn't say which kinds {kind.api_version} has"
                core.kind_changed(kind, delayed("Unavailable", message))
        self._looked = True

    def _path(self, kind: Ref) -> str:
        return path_of(kind, self._driver.plurals.get(kind))

    async def _holds_ours(self, kind: Ref) -> bool:
        query = {"labelSelector": f"{marks.TYPE}={ownership.type_label(kind)}", "limit": "1"}
        try:
            async with self._slots, asyncio.timeout(_SURVEY_SECONDS):
                page = await self._client.get(self._path(kind), query)
        except (KubeError, TimeoutError) as error:
            if isinstance(error, KubeError) and error.status == 403:
                self._surveyed.add(kind)
            else:
                log.warning("can't look for jobs in %s: %s", self._path(kind), error)
            return False
        self._surveyed.add(kind)
        return bool(page.get("items") or page["metadata"].get("continue"))

    def _informer(self, kind: Ref) -> Informer[Job | None]:
        core = self._driver.core

        def read(obj: Json) -> Job | None:
            return None if ownership.is_copy(obj, kind) else read_job(core.cluster, kind, obj)

        def changed(old: Job | None, new: Job | None) -> None:
            core.job_changed(old, new)
            self._driver.wake()

        def deleted(final: Job | None) -> None:
            if final:
                core.job_deleted(final)

        return Informer(
            self._client,
            self._path(kind),
            changed,
            slim=read,
            prepare=partial(expressions.with_state, kind),
            on_deleted=deleted,
            on_status=self._publish,
        )

    def _publish(self) -> None:
        watch_states = {
            kind: _watch_state(kind, informer) for kind, (informer, _) in self._informers.items()
        }
        for kind, watch_state in watch_states.items():
            self._driver.core.kind_changed(kind, watch_state)
        self.synced |= self._looked and LISTING not in watch_states.values()
        self._on_status()


def _watch_state(kind: Ref, informer: Informer[Job | None]) -> Verdict:
    if informer.trouble:
        message = f"the agent can't watch {kind.api_version} {kind.kind}: {informer.trouble}"
        if informer.forbidden:
            return rejected("Forbidden", message)
        return delayed("Unwatched", message)
    if not informer.synced.is_set():
        return LISTING
    return WATCHED if informer.served else _not_served(kind)


def _not_served(kind: Ref) -> Verdict:
    return rejected("NotServed", f"the cluster doesn't serve {kind.api_version} {kind.kind}")
