"""Starts the processes of a chaos run: two hubs, three etcd members and three clusters."""

from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from hyperfed import Client
from hyperfed.fleet import Fleet
from hyperfed_sandbox import Sandbox
from hyperfed_sandbox.members import local_members
from tests.e2e.builders import nodes
from tests.e2e.command import HYPERFED
from tests.e2e.member import Member
from tests.proxy import Proxy
from tests.services.replicas import Part, Quorum, Replicas
from tests.support import until

CLUSTERS = ("a", "b", "c")


@dataclass
class Running:
    etcd: Quorum
    hubs: Replicas
    client: Client
    box: Sandbox
    members: dict[str, Member]
    agents: dict[str, Part]
    links: dict[str, list[Proxy]]
    """Each agent reaches each hub through a proxy of its own."""

    def wait_until_ready(self):
        ready = dict.fromkeys(CLUSTERS, "Ready")
        until(lambda: {c.name: c.status.phase for c in self.client.list("cluster")} == ready, 120)


@contextmanager
def running(folder):
    fleet = Fleet.model_validate({"clusters": [{"name": c, "nodes": [nodes(4)]} for c in CLUSTERS]})
    with ExitStack() as stack:
        kubeconfigs = stack.enter_context(local_members(folder / "members", fleet))
        etcd = stack.enter_context(Quorum(folder))
        hubs = stack.enter_context(Replicas(folder, etcd))
        hubs.start(2)
        client = stack.enter_context(Client(hubs.config()))
        members, agents, links = {}, {}, {}
        for name, kubeconfig in kubeconfigs.items():
            members[name] = stack.enter_context(closing(Member(name, kubeconfig, folder)))
            links[name] = [stack.enter_context(closing(Proxy(hub.address))) for hub in hubs.all]
            command = [*HYPERFED, "agent", "--state-dir", folder / name, "--kubeconfig", kubeconfig]
            command += [f"--hub={link.address}" for link in links[name]]
            command += ["--join-token", client.create_join_token(name).token]
            agents[name] = Part(command, folder / f"agent-{name}.log").launch()
            stack.callback(agents[name].kill)
        parts = Running(etcd, hubs, client, Sandbox(folder / "members"), members, agents, links)
        parts.wait_until_ready()
        yield parts
