"""Starts an agent: opens its state folder, joins the election, and runs a term while it leads."""

import asyncio
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from hyperfed.allowance import Allowance
from hyperfed.errors import ConfigError, HyperfedError
from hyperfed.health import Readiness, serve_health
from hyperfed.kube import KubeClient
from hyperfed.telemetry import metrics
from hyperfed.transport import JoinToken
from hyperfed_agent.connection import identity
from hyperfed_agent.connection.identity import Identity
from hyperfed_agent.connection.identity_secret import IdentitySecret
from hyperfed_agent.connection.renewal import Renewal
from hyperfed_agent.core.cluster.topology import check_labels
from hyperfed_agent.election.election import Election
from hyperfed_agent.journal.local import Journal
from hyperfed_agent.term import Term
from hyperfed_agent.watch.gangs import GangChoice
from hyperfed_agent.watch.watches import await_member_id, read_member_id, require_same_member

POD_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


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
    lease_namespace: str | None = None
    """Holds the agents' Lease and Secret. None is the pod's own, or else kube-system."""
    gangs: GangChoice = field(default_factory=GangChoice)
    """By default, every gang scheduler whose PodGroup the member serves."""
    allowance: Allowance = field(default_factory=Allowance)
    health_listen: str = ""
    topology_labels: tuple[str, ...] = ()
    """The node labels that name network domains, the tightest first."""
    ignore_kueue: bool = False
    """The member's Kueue is for other tenants, so the hub places jobs as if there were none."""
    bundle_cache: Path | None = None
    """None is `bundles` in the state folder."""


async def run(settings: AgentSettings) -> None:
    """Run until cancelled. Raises HyperfedError for a fault that a retry wouldn't fix."""
    if not settings.hubs:
        raise ConfigError("the agent needs the address of a hub")
    check_labels(settings.topology_labels)
    token = JoinToken.decode(settings.join_token) if settings.join_token else None
    readiness = Readiness()
    with identity.locked(settings.state_dir):
        async with (
            serve_health(settings.health_listen, readiness),
            await KubeClient.open(
                settings.kubeconfig, settings.context, allow_plaintext=settings.plaintext
            ) as client,
        ):
            with closing(Journal(settings.state_dir / "journal.db")) as journal:
                agent = _Agent(settings, token, client, journal)
                readiness.obstacle = agent.obstacle
                agent.offer_gauges()
                await agent.run()


def guarded(settings: AgentSettings) -> AgentSettings:
    """Keep jobs out of the namespaces whose credentials would give them the whole cluster."""
    reserved = (_lease_namespace(settings), "kube-system")
    return replace(settings, allowance=replace(settings.allowance, reserved=reserved))


def _lease_namespace(settings: AgentSettings) -> str:
    if settings.lease_namespace:
        return settings.lease_namespace
    # With a kubeconfig, the pod may be in another cluster than the member.
    if settings.kubeconfig is None and POD_NAMESPACE_FILE.exists():
        return POD_NAMESPACE_FILE.read_text().strip()
    return "kube-system"


class _Agent:
    def __init__(
        self, settings: AgentSettings, token: JoinToken | None, client: KubeClient, journal: Journal
    ) -> None:
        namespace = _lease_namespace(settings)
        self._settings = settings
        self._token = token
        self._client = client
        self._journal = journal
        self._saved = identity.load(settings.state_dir)
        self._election = Election(client, namespace, identity.instance_name(settings.state_dir))
        self._secret = IdentitySecret(client, namespace, self._election)
        self._term: Term | None = None
        self._saving = asyncio.Lock()

    def offer_gauges(self) -> None:
        metrics.gauge(
            "hyperfed_agent_leading",
            "1 if this agent holds its cluster's Lease",
            lambda: [(int(self._election.leads), {})],
        )
        metrics.gauge(
            "hyperfed_agent_connected",
            "1 while this agent gets orders from a hub",
            lambda: [(int(bool(self._term and self._term.connected)), {})],
        )

    def obstacle(self) -> str:
        """Why the agent isn't ready, or "".

        A standby is ready. So is a leader whose hub is down, since no rollout would fix that.
        """
        election = self._election
        if election.trouble:
            return election.trouble
        if not election.leads:
            return "" if election.term else "starting"
        return self._term.obstacle if self._term else "joining"

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._election.run(self._check_member), name="election")
                while True:
                    await self._serve_once()
        except ExceptionGroup as group:
            first: Exception = group
            while isinstance(first, ExceptionGroup):
                first = first.exceptions[0]
            if isinstance(first, HyperfedError):
                raise first from None
            raise
        finally:
            await self._election.release()

    async def _check_member(self) -> None:
        if self._saved:
            require_same_member(self._saved.member_id, await read_member_id(self._client))

    async def _serve_once(self) -> None:
        election = self._election
        # An agent that has never seen a leader may be the only one that can tell of the trouble.
        await election.until(
            lambda: election.leads or (election.trouble and self._saved and not election.term)
        )
        term = election.term
        async with asyncio.TaskGroup() as tasks:
            leading = tasks.create_task(self._lead(), name="term")
            await election.until(lambda: election.term != term)
            leading.cancel()

    async def _lead(self) -> None:
        if self._saved and not self._election.leads:
            async with asyncio.TaskGroup() as tasks:
                early = tasks.create_task(self._serve(self._saved))
                await self._election.until(lambda: self._election.leads)
                if await self._identify() != self._saved:
                    early.cancel()  # Otherwise it goes on as the term itself.
        await self._serve(await self._identify())

    async def _identify(self) -> Identity:
        settings, member_id = self._settings, await await_member_id(self._client)
        async with self._saving:
            return await identity.establish(
                settings.state_dir,
                self._secret,
                settings.hubs,
                self._token,
                member_id,
                settings.plaintext,
            )

    async def _save_renewed(self, me: Identity) -> None:
        await self._election.until(lambda: self._election.leads)
        async with self._saving:  # Or it could overwrite a join that is under way.
            await identity.save_renewed(self._settings.state_dir, self._secret, me)
        self._saved = me

    async def _serve(self, me: Identity) -> None:
        settings = self._settings
        renewal = Renewal(me, self._save_renewed, partial(identity.read_shared, self._secret))
        self._term = Term(me, self._client, self._journal, self._election, settings.allowance)
        try:
            await self._term.run(
                settings.hubs,
                settings.plaintext,
                settings.bundle_cache or settings.state_dir / "bundles",
                settings.gangs,
                renewal,
                settings.topology_labels,
                settings.ignore_kueue,
            )
        finally:
            self._term = None
