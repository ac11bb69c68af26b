"""Refreshes a client's credentials. Only a request that was refused waits for the refresh."""

import asyncio
import logging
import math
import time
from pathlib import Path

from hyperfed.errors import ConfigError
from hyperfed.kube import credentials
from hyperfed.kube.credentials import Credentials

log = logging.getLogger(__name__)

_REREAD_SECONDS = 60
_AFTER_FAILURE_SECONDS = 10
_AFTER_REFUSAL_SECONDS = 1


class Login:
    def __init__(self, kubeconfig: Path | None, context: str | None, first: Credentials) -> None:
        self._kubeconfig, self._context, self._current = kubeconfig, context, first
        self._loading: asyncio.Task[None] | None = None
        self._due = self._next_look()
        self._renewed_at = -math.inf

    def _next_look(self) -> float:
        answer = self._current.answer
        left = answer.due - time.time() if answer else math.inf
        return time.monotonic() + min(left, _REREAD_SECONDS)

    def current(self) -> Credentials:
        if not self._loading and time.monotonic() >= self._due:
            answer = self._current.answer
            self._start(renew=bool(answer and answer.due <= time.time()))
        return self._current

    async def replacing(self, refused: Credentials) -> Credentials:
        """Get new credentials after a 401. Requests refused together share one run of a plugin."""
        since = time.monotonic() - _AFTER_REFUSAL_SECONDS
        while (self._current.authorization, self._current.tls) == (
            refused.authorization,
            refused.tls,
        ):
            if not self._loading:
                if self._renewed_at > since:
                    break
                self._start(renew=True)
            assert self._loading
            await asyncio.wait([self._loading])
        return self._current

    async def close(self) -> None:
        if self._loading:
            self._loading.cancel()
            await asyncio.wait([self._loading])

    def _start(self, *, renew: bool) -> None:
        self._loading = asyncio.create_task(self._load(renew), name="credentials")

    async def _load(self, renew: bool) -> None:
        try:
            old = self._current
            fresh = await credentials.load(self._kubeconfig, self._context, old, renew=renew)
            # Someone may have switched the file's current context to another cluster.
            if fresh.server != old.server:
                raise ConfigError(f"the kubeconfig now names another server, {fresh.server}")
            self._current = fresh
            self._due = self._next_look()
        except ConfigError as error:
            log.warning("keeping the earlier credentials: %s", error)
            self._due = max(self._next_look(), time.monotonic() + _AFTER_FAILURE_SECONDS)
        finally:
            self._loading = None
            self._renewed_at = time.monotonic() if renew else self._renewed_at
