"""Serves the HTTP endpoints on which a kubelet probes the hub and the agent."""

import re
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from hyperfed.errors import ConfigError

_ADDRESS = re.compile(r"(?P<host>[\w.-]*|\[[\w:.%]+\]):(?P<port>\d{1,5})", re.ASCII)


@dataclass
class Readiness:
    obstacle: Callable[[], str] = lambda: "starting"
    """Why the process can't do its work now. Empty when it can."""


def split_address(address: str, flag: str) -> tuple[str, int]:
    if not (match := _ADDRESS.fullmatch(address)) or int(match["port"]) > 65535:
        raise ConfigError(f"{flag} {address!r} is not an address such as 0.0.0.0:8081")
    return match["host"].strip("[]"), int(match["port"])


@asynccontextmanager
async def serve_health(address: str, readiness: Readiness) -> AsyncIterator[None]:
    """Serve the probes, unless the address is empty. `/healthz` passes while the loop runs."""
    if not address:
        yield
        return
    host, port = split_address(address, "--health-listen")
    from aiohttp import web  # Slow to import, and most runs don't need it.

    async def answer(request: web.Request) -> web.Response:
        why = readiness.obstacle() if request.path == "/readyz" else ""
        return web.Response(status=503 if why else 200, text=f"{why or 'ok'}\n")

    app = web.Application()
    app.add_routes([web.get("/healthz", answer), web.get("/readyz", answer)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host or None, port).start()
        except (OSError, UnicodeError) as error:
            raise ConfigError(f"can't listen on {address} for health checks: {error}") from None
        yield
    finally:
        await runner.cleanup()
