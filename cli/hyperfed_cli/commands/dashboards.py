"""Implements the `dashboard` command, which serves the web dashboard on this machine."""

import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated
from urllib.parse import quote, urlencode

import typer

from hyperfed_cli.options import ConfigOption, NamespaceOption, Words, connect, defaults, targets
from hyperfed_cli.output import complain, say

if TYPE_CHECKING:
    from hyperfed.config import ClientConfig

app = typer.Typer()


@app.command()
def dashboard(
    words: Words = None,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port on 127.0.0.1; any free one if 0.")
    ] = 0,
    browser: Annotated[bool, typer.Option(help="Open it, besides printing the link.")] = True,
    namespace: NamespaceOption = None,
    config: ConfigOption = None,
) -> None:
    """Open the dashboard, or one workload's page, until Ctrl-C."""
    import asyncio

    from hyperfed.config import find_config

    namespace = namespace or defaults.namespace
    wanted = targets(words, None, namespace, config) if words else []
    if len(wanted) > 1 or not all(target.kind.runs for target in wanted):
        raise typer.BadParameter("name at most one workload or flow, or one kind of them")
    filters = {"namespace": namespace} if namespace else {}
    filters |= {"kind": wanted[0].kind.key} if wanted else {}
    route = f"/workloads?{urlencode(filters)}" if filters else "/"
    # Report a bad config, token or name here, and not in the browser.
    with connect(config, namespace) as hub:
        caller = hub.whoami()
        if wanted and wanted[0].name:
            item = hub.get(wanted[0].kind.key, wanted[0].name)
            route = "/workloads/" + "/".join(map(quote, (item.namespace, item.type.key, item.name)))
    with suppress(KeyboardInterrupt):
        settings = find_config(config or defaults.config)
        asyncio.run(_serve(settings, caller.name, port, route, browser))


async def _serve(config: "ClientConfig", caller: str, port: int, route: str, browser: bool) -> None:
    import asyncio
    import threading
    import webbrowser

    from hyperfed_services.dashboard.web import LocalSession, serve

    own = LocalSession()
    async with serve(config, "127.0.0.1", port, own=own) as bound:
        link = f"http://127.0.0.1:{bound}/#{route}{'&' if '?' in route else '?'}"
        say(f"{link}key={own.key}")
        sys.stdout.flush()
        complain(f"Whoever has this link on this machine reads as {caller}. Ctrl-C ends it.")
        if browser and _has_browser():
            # Opening may take until the browser is closed.
            opening = (f"{link}ticket={own.ticket}",)
            threading.Thread(target=webbrowser.open, args=opening, daemon=True).start()
        await asyncio.Event().wait()


def _has_browser() -> bool:
    """Without a display, Python would start a text browser, which can't show the page."""
    signs = ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")
    return sys.platform != "linux" or any(map(os.environ.get, signs))
