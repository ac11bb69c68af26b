"""Defines `AsyncClient`, and its methods that submit manifests.

Its other methods come from the base classes in this folder. `Client` runs the same code without an
event loop.
"""

import builtins
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import orjson

from hyperfed import errors, manifests
from hyperfed.client import messages
from hyperfed.client.admin import OperatorCalls
from hyperfed.client.bundles import BundleCalls
from hyperfed.client.connection import HubRefusalError
from hyperfed.client.inventory import InventoryCalls
from hyperfed.client.listings import ListingCalls
from hyperfed.client.logs import LogCalls
from hyperfed.client.retries import ConfigSource
from hyperfed.client.tokens import TokenCalls
from hyperfed.client.watching import WatchCalls
from hyperfed.manifests import Loaded, Source
from hyperfed.manifests.defined import needs_jq
from hyperfed.manifests.loading import lacks_definitions, read
from hyperfed.resources import (
    Applied,
    Resource,
    WorkloadPlan,
)
from hyperfed.v1 import (
    api_pb2,
    controller_pb2,
)

__all__ = ["AsyncClient", "ConfigSource", "Input"]

T = TypeVar("T")
Input = Source | Resource | Loaded | Sequence[Source | Resource]


class AsyncClient(
    WatchCalls, LogCalls, ListingCalls, OperatorCalls, TokenCalls, InventoryCalls, BundleCalls
):
    """A client of a hub. Methods that act on one object take a Resource, or a kind and a name.

    `timeout` bounds each call. Every failure is a `hyperfed.HyperfedError`.
    """

    async def _load(
        self, sources: Iterable[Input], namespace: str | None, *, skip_unheld: bool = False
    ) -> Loaded:
        flat: builtins.list[Any] = []
        for source in sources:
            flat += source if isinstance(source, builtins.list | tuple) else [source]
        given = [s.to_dict() if isinstance(s, Resource) else s for s in flat]
        if len(given) == 1 and isinstance(given[0], Loaded):
            return given[0]

        plain = [o for s in given for o in (s.objects if isinstance(s, Loaded) else [s])]
        # Reading files and running a definition's jq would block the event loop.
        quick = all(isinstance(s, dict) and not needs_jq(s) for s in plain)

        async def run(work: Callable[[], T]) -> T:
            return work() if quick else await self._connection.offload(work)

        inputs = await run(lambda: read(plain))
        known = await self.definitions() if await run(lambda: lacks_definitions(inputs)) else []
        namespace = namespace or self._chosen_namespace
        loaded = await run(
            lambda: manifests.load(
                inputs, namespace=namespace, definitions=known, skip_unheld=skip_unheld
            )
        )
        for problem in loaded.warnings:
            warnings.warn(str(problem), errors.ManifestWarning, stacklevel=_callers_level())
        return loaded

    async def _submit(
        self, method: str, request: Any, loaded: Loaded, *, repeatable: bool = True
    ) -> Any:
        request.objects.extend(map(orjson.dumps, loaded.objects))
        try:
            response = await self._call(method, request, repeatable=repeatable)
        except HubRefusalError as error:
            located = (loaded.documents[index].locate(problem) for index, problem in error.indexed)
            raise errors.InvalidError(located) from None
        for each in response.fleet_warnings:
            found = errors.Problem(each.message, each.path, each.hint)
            text = str(loaded.documents[each.index].locate(found))
            warnings.warn(text, errors.ManifestWarning, stacklevel=_callers_level())
        return response

    async def apply(
        self,
        *sources: Input,
        namespace: str | None = None,
        restart: bool = False,
        dry_run: bool = False,
    ) -> builtins.list[Resource]:
        """Create or replace the objects in files, folders, dicts or typed models: all or none.

        `restart` lets a template edit replace running children. Warnings about the manifests
        are issued as ManifestWarning.
        """
        results = await self.apply_detailed(
            *sources, namespace=namespace, restart=restart, dry_run=dry_run
        )
        return [result.resource for result in results]

    async def apply_detailed(
        self,
        *sources: Input,
        namespace: str | None = None,
        restart: bool = False,
        dry_run: bool = False,
    ) -> builtins.list[Applied]:
        """Like `apply`, and says of each object whether it was created, changed or the same."""
        loaded = await self._load(sources, namespace)
        request = api_pb2.ApplyRequest(restart=restart, dry_run=dry_run)
        # Sent twice, a generateName would make two jobs.
        named = all(obj["metadata"].get("name") for obj in loaded.objects)
        response = await self._submit("Apply", request, loaded, repeatable=named)
        return [messages.applied(result) for result in response.results]

    async def plan(
        self, *sources: Input, namespace: str | None = None
    ) -> builtins.list[WorkloadPlan]:
        """Return where each workload would go now, or why it would wait. Nothing is stored."""
        loaded = await self._load(sources, namespace, skip_unheld=True)
        response = await self._submit("Plan", controller_pb2.PlanRequest(), loaded)
        return [WorkloadPlan.from_message(message) for message in response.workloads]


def _callers_level() -> int:
    """Return the `stacklevel` of the first frame outside this package."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        level, frame = level + 1, frame.f_back
    return level
