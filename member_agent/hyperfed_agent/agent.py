"""Starts an agent."""

import asyncio
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from hyperfed.errors import ConfigError, HyperfedError
from hyperfed.transport import JoinToken
from hyperfed_agent import identity
from hyperfed_agent.core.core import Core
from hyperfed_agent.driver import Driver
from hyperfed_agent.identity import Identity
from hyperfed_agent.journal import Journal
from hyperfed_agent.kube import KubeClient
from hyperfed_agent.link import stay_connected
from hyperfed_agent.watches import Watches, await_member_id, require_same_member


@dataclass(frozen=True, slots=True)
class AgentSettings:
    hubs: tuple[str, ...]
    """Addresses of one hub's gateways, tried in turn."""
    state_dir: Path
    kubeconfig: Path | None = None
    """None uses the credentials of the pod that the agent runs in."""
    context: str | None = None
    join_token: str | None = field(default=None, repr=False)
    plaintext: bool = False
    """Reach the hub without TLS, and allow an http:// API server."""


async def run(settings: AgentSettings) -> None:
    """Run until cancelled. A HyperfedError is a fault that trying again wouldn't mend."""
    if not settings.hubs:
        raise ConfigError("the agent needs the address of a hub")
    token = JoinToken.decode(settings.join_token) if settings.join_token else None
    with identity.locked(settings.state_dir):
        async with await KubeClient.open(
            settings.kubeconfig, settings.context, allow_plaintext=settings.plaintext
        ) as client:
            me = await _identify(settings, token, client)
            with closing(Journal(settings.state_dir / "journal.db")) as journal:
                await _serve(settings, me, client, journal)


async def _identify(
    settings: AgentSettings, token: JoinToken | None, client: KubeClient
) -> Identity:
    saved = identity.load(settings.state_dir)
    if saved and (token is None or saved.came_from(token)):
        return saved
    if token is None:
        raise ConfigError(
            f"no agent has joined with the state folder {settings.state_dir}; "
            "give it a token from `hyperfed cluster join`"
        )
    member_id = await await_member_id(client)
    if saved:
        require_same_member(saved.member_id, member_id)
    return await identity.join(
        settings.state_dir, settings.hubs, token, member_id, settings.plaintext
    )


async def _serve(
    settings: AgentSettings, me: Identity, client: KubeClient, journal: Journal
) -> None:
    driver = Driver(Core(me.cluster, journal.load()), journal, client)
    try:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(driver.run(), name="driver")
            tasks.create_task(Watches(client, driver, me.member_id).run(), name="watches")
            tasks.create_task(
                stay_connected(settings.hubs, me, settings.plaintext, driver), name="link"
            )
    except ExceptionGroup as group:
        first: Exception = group
        while isinstance(first, ExceptionGroup):
            first = first.exceptions[0]
        if isinstance(first, HyperfedError):
            raise first from None
        raise
