"""Gives the client its methods that find a job by its name alone."""

import builtins
from difflib import get_close_matches

from hyperfed import errors
from hyperfed.client.retries import Caller
from hyperfed.v1 import api_pb2

_SUGGESTED = 3


class JobNameCalls(Caller):
    async def resolve(self, name: str, *, namespace: str | None = None) -> str:
        """Return "kind/name" for the one job or flow of this name. Other methods take that.

        Raises InvalidError if several kinds have one, and NotFoundError if none has.
        """
        namespace = namespace or self.namespace
        found = await self._find_job(name, namespace)
        choices = [f"{kind}/{name}" for kind in found.kinds]
        if len(choices) == 1:
            return choices[0]
        if choices:
            raise errors.InvalidError(f"several jobs are called {name}; use {' or '.join(choices)}")
        message = f"there is no job {name[:253]} in namespace {namespace}"
        if others := found.other_namespaces:
            message += f", but there is one in namespace {', '.join(others)}"
        longer = [each for each in found.nearby if name and each.startswith(name)]
        near = get_close_matches(name[:253], found.nearby, _SUGGESTED) + longer
        if near := [*dict.fromkeys(near)][:_SUGGESTED]:
            message += f" (did you mean {' or '.join(near)}?)"
        raise errors.NotFoundError(message)

    async def job_names(
        self, prefix: str = "", *, namespace: str | None = None
    ) -> builtins.list[str]:
        """Return the names of jobs and flows that begin so: at least the first 150 of each kind."""
        found = await self._find_job(prefix, namespace, nearby=True)
        return [name for name in found.nearby if name.startswith(prefix)]

    async def _find_job(
        self, name: str, namespace: str | None, *, nearby: bool = False
    ) -> api_pb2.FindJobResponse:
        request = api_pb2.FindJobRequest(
            namespace=namespace or self.namespace, name=name, nearby=nearby
        )
        response: api_pb2.FindJobResponse = await self._call("FindJob", request)
        return response
