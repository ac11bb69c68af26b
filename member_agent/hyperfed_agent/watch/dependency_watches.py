"""Watches hyperfed's copies of the dependencies whose kinds a member may lack."""

import asyncio
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

from hyperfed.kube import Informer
from hyperfed_agent.core.model import Ref


class DependencyWatches:
    """A failure here doesn't make the cluster unready. Only the jobs that need the kind wait."""

    def __init__(self, kinds: Iterable[Ref], watch: Callable[[Ref], list[Informer[Any]]]) -> None:
        self._unserved, self._watch = list(kinds), watch
        self._informers: dict[Ref, list[Informer[Any]]] = {}
        self._unstarted = asyncio.Queue[Informer[Any]]()

    def follow(self, served: Container[Ref]) -> None:
        """Start to watch the kinds that discovery has found. Every cluster has the core group."""
        for kind in [k for k in self._unserved if k in served or k.api_version == "v1"]:
            self._unserved.remove(kind)
            self._informers[kind] = self._watch(kind)
            for informer in self._informers[kind]:
                self._unstarted.put_nowait(informer)

    @property
    def usable(self) -> Iterator[Ref]:
        for kind, informers in self._informers.items():
            if any(each.served and not (each.trouble and each.forbidden) for each in informers):
                yield kind

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                informer = await self._unstarted.get()
                tasks.create_task(informer.run(), name=f"watch {informer.path}")
