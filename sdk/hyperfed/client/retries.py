"""Holds what all of a client's methods share: the connection, and the rules for retrying a call."""

import os
import random
import time
from typing import Any, Self

from hyperfed import errors
from hyperfed.client.connection import Connection, UnsentError
from hyperfed.config import ClientConfig, find_config
from hyperfed.resources import (
    Resource,
)
from hyperfed.telemetry import tracing

ConfigSource = ClientConfig | str | os.PathLike[str] | None
RECONNECT_SECONDS = 5
"""How long a call is retried while no hub answers, unless its timeout is shorter."""


class Caller:
    _connection_type = Connection

    def __init__(
        self, config: ConfigSource = None, *, namespace: str | None = None, timeout: float = 60
    ) -> None:
        self.config = config if isinstance(config, ClientConfig) else find_config(config)
        self.namespace = namespace or self.config.namespace or "default"
        self._chosen_namespace = namespace
        self._timeout = timeout
        self._connection = self._connection_type(self.config)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._connection.close()

    async def _call(self, method: str, request: object, *, repeatable: bool = True) -> Any:
        with tracing.span(method, kind="CLIENT"):
            return await self._insist(method, request, repeatable)

    async def _insist(self, method: str, request: object, repeatable: bool) -> Any:
        started, untried = time.monotonic(), len(self.config.hubs)
        while True:
            try:
                return await self._connection.call(method, request, self._timeout)
            except errors.RateLimitedError as error:
                await self._wait_for_rate_limit(error, started)
            except errors.UnavailableError as error:
                untried -= 1
                # A frozen hub may use up all the time for reconnecting. The others are still tried.
                patience = self._timeout if untried > 0 else min(self._timeout, RECONNECT_SECONDS)
                safe = repeatable or isinstance(error, UnsentError)
                if not safe or time.monotonic() - started > patience:
                    raise
                await self._connection.pause()

    async def _wait_for_rate_limit(self, error: errors.RateLimitedError, started: float) -> None:
        """Wait as long as the rate limit asks, unless that would pass the timeout."""
        waited = time.monotonic() - started
        if (spare := self._timeout - waited - error.retry_after) < 0:
            raise error
        # Calls that were refused together spread out, more widely the longer they have waited.
        await self._connection.pause(error.retry_after + random.uniform(0, min(waited, spare, 2)))

    def _target(self, target: Resource | str, name: str, namespace: str | None) -> dict[str, str]:
        if isinstance(target, Resource):
            return {"kind": target.type.key, "namespace": target.namespace, "name": target.name}
        if not name:
            target, _, name = target.partition("/")
        return {"kind": target, "namespace": namespace or self.namespace, "name": name}


def whole_number(value: int, name: str) -> int:
    if not (isinstance(value, int) and 0 <= value < 2**32):
        raise errors.InvalidError(f"{name} must be a whole number from 0, not {value!r}")
    return value
