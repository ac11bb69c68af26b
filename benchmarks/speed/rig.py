"""Runs members that only store jobs and, once the floor is measured, a hub and its agents."""

from pathlib import Path

from hyperfed.fleet import Fleet
from hyperfed_sandbox import folders, members
from hyperfed_sandbox.sandbox import Sandbox
from hyperfed_sandbox.standin.crds import crd_files
from hyperfed_services.runtime.processes import free_port
from hyperfed_services.store.local_etcd import LocalEtcd

CLUSTERS = ("north", "west", "east")
_OURS = ("agent/", "hub", "etcd")


class Rig(Sandbox):
    def __init__(self, folder: Path, nodes: int) -> None:
        super().__init__(folder)
        pool = [{"count": nodes, "resources": {"cpu": "96", "nvidia.com/gpu": "8"}}]
        clusters = [{"name": name, "nodes": pool} for name in CLUSTERS]
        self._fleet = Fleet.model_validate({"clusters": clusters})

    def start_members(self, crds: Path | None) -> None:
        files = crd_files(crds)
        with folders.starting(self.folder) as parts:
            clusters = members.Members(self.folder, self._fleet, parts, detach=False)
            clusters.launch(files, volcano=False, fsync=True)
            parts.wait_until_serving(members.STANDIN, parts.names())
            # It has made the CRDs and the nodes, and no controller is to run.
            parts.kill(members.STANDIN)
            self._brought_up = True

    def start_hub(self) -> None:
        etcd, address = LocalEtcd(self.folder / "etcd"), f"127.0.0.1:{free_port()}"
        self._parts.launch("etcd", etcd.command(), members.etcd_probe(etcd), detach=False)
        self._parts.wait_until_serving("etcd")
        self._parts.launch("hub", self._hub_command(address, etcd), None, detach=False)
        self._parts.wait_until(self._hub_answers, "hub", ["etcd"])
        for name, command in self._register(self._fleet, address):
            self._parts.launch(name, command, None, detach=False)
        for cluster in CLUSTERS:
            self._wait_for_agent(cluster, ["hub"])
        self._publish_config()

    def stop_hub(self) -> None:
        self._parts.kill(*(part for part in self.parts() if part.startswith(_OURS)))

    def pids(self) -> dict[str, list[int]]:
        """Of the parts that run, by role: hub, etcd, agent, member and members-etcd."""
        roles: dict[str, list[int]] = {}
        for part in self.parts():
            if pid := self.pid(part):
                roles.setdefault(part.partition("/")[0], []).append(pid)
        return roles
