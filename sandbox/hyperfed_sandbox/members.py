"""Starts the member clusters: real API servers and controller managers with simulated nodes."""

import base64
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import yaml

from hyperfed.files import write_private
from hyperfed.fleet import Fleet
from hyperfed.fleet.file import FleetCluster
from hyperfed_sandbox import folders
from hyperfed_sandbox.fleet_objects import cluster_objects
from hyperfed_sandbox.parts import Parts
from hyperfed_sandbox.probes import Probe
from hyperfed_sandbox.standin.crds import crd_files
from hyperfed_sandbox.standin.settings import (
    ControlSettings,
    KueueSettings,
    MemberSettings,
    Settings,
)
from hyperfed_services.runtime.pki import Authority, TlsFiles
from hyperfed_services.runtime.processes import free_port
from hyperfed_services.runtime.programs import find_programs
from hyperfed_services.store.local_etcd import LocalEtcd

ETCD = "members-etcd"
STANDIN = "standin"
CONTROL = "control"
PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager")
_SCHEDULER = "kube-scheduler"
"""It runs only for members that have devices, whose claims it allocates."""

# No node-lifecycle controller: simulated nodes send no heartbeats, and keep the state given them.
_CONTROLLERS = (
    "serviceaccount",
    "serviceaccount-token",
    "garbagecollector",
    "namespace",
    "podgc",
    "pvc-protection",
    "resourcequota",
    "clusterrole-aggregation",
    "job",
    "deployment",
    "replicaset",
    "statefulset",
    "ttl-after-finished",
)


@contextmanager
def local_members(
    folder: Path,
    fleet: Fleet,
    *,
    crds: Path | None = None,
    volcano: bool = True,
    run_commands: bool = False,
) -> Iterator[dict[str, Path]]:
    """Run the fleet's clusters with no hub, and give an admin's kubeconfig for each by name.

    Meanwhile `Sandbox(folder)` can kill and start their parts.
    """
    folder = folder.absolute()
    files = crd_files(crds)
    with folders.starting(folder) as parts:
        members = Members(folder, fleet, parts, detach=False)
        members.launch(files, volcano=volcano, run_commands=run_commands)
        members.launch_controllers()
        members.wait_for_controllers()
    try:
        yield {cluster.name: folders.kubeconfig(folder, cluster.name) for cluster in fleet.clusters}
    finally:
        parts.kill(*parts.names())


def etcd_probe(etcd: LocalEtcd) -> Probe:
    return Probe(urlsplit(etcd.endpoint).port or 0, "/health", etcd.client_tls)


def _standin_authority(folder: Path) -> Authority:
    return Authority(folder / STANDIN, "hyperfed-standin")


def _kueue_settings(cluster: FleetCluster) -> KueueSettings | None:
    if not (kueue := cluster.kueue):
        return None
    return KueueSettings(
        objects=list(kueue.objects(cluster.resource_names())),
        integrations=kueue.integrations,
        pods_ready_seconds=kueue.pods_ready_seconds,
    )


def standin(
    folder: Path,
    fleet: Fleet,
    crds: list[Path] | None = None,
    volcano: bool = True,
    control: ControlSettings | None = None,
    run_commands: bool = False,
) -> tuple[list[str], Probe]:
    """The command of the stand-in for the clusters whose kubeconfigs are in `folder`."""
    kubelet_port = free_port()
    settings = Settings(
        port=free_port(),
        kubelet_port=kubelet_port,
        tls=_standin_authority(folder).issue("standin"),
        crds=crds,
        volcano=volcano,
        control=control,
        run_commands=run_commands,
        members=[
            MemberSettings(
                name=cluster.name,
                kubeconfig=folders.kubeconfig(folder, cluster.name),
                provisioned=folder / "members" / cluster.name / "provisioned",
                objects=cluster_objects(cluster, kubelet_port),
                gang_scheduler=cluster.gang_scheduler,
                operator_gangs=bool(cluster.operator_gang_scheduler),
                pod_address=cluster.pod_address,
                real_scheduler=cluster.has_devices,
                has_volcano=cluster.volcano,
                kueue=_kueue_settings(cluster),
            )
            for cluster in fleet.clusters
        ],
    )
    path = folder / STANDIN / "settings.json"
    write_private(path, settings.model_dump_json())
    command = [sys.executable, "-m", "hyperfed_sandbox.standin", str(path)]
    return command, Probe(settings.port, "/readyz", settings.tls)


class Members:
    """Starts the members in three steps, so that a caller can start other things in between.

    With `control`, the files of its CRDs, there is one more cluster, which has no nodes.
    """

    def __init__(
        self,
        folder: Path,
        fleet: Fleet,
        parts: Parts,
        *,
        detach: bool,
        control: list[Path] | None = None,
    ) -> None:
        self._folder = folder
        self._fleet = fleet
        self._parts = parts
        self._detach = detach
        self._with_devices = {cluster.name for cluster in fleet.clusters if cluster.has_devices}
        found = find_programs(*PROGRAMS, *([_SCHEDULER] if self._with_devices else []))
        self._programs = {name: str(path) for name, path in found.items()}
        self._members = [_Member(folder, c.name, c.admission) for c in fleet.clusters]
        self._servers = {f"member/{member.name}": member for member in self._members}
        self._control = None
        if control is not None:
            server = self._servers[CONTROL] = _Member(folder, CONTROL)
            self._control = ControlSettings(
                kubeconfig=server.kubeconfig, provisioned=server.home / "provisioned", crds=control
            )

    def launch(
        self,
        crds: list[Path] | None,
        *,
        volcano: bool,
        run_commands: bool = False,
        fsync: bool = False,
    ) -> None:
        etcd = LocalEtcd(self._folder / ETCD)
        # The members' data needn't outlive the machine, and syncing it slows every request.
        flags = [] if fsync else ["--unsafe-no-fsync"]
        self._launch(ETCD, [*etcd.command(), *flags], etcd_probe(etcd))
        # An API server that finds no etcd backs off for longer than etcd takes to start.
        self._parts.wait_until_serving(ETCD)
        authority = _standin_authority(self._folder)
        for part, member in self._servers.items():
            command = [self._programs["kube-apiserver"], *member.api_server_flags(etcd)]
            command += member.kubelet_flags(authority)
            self._launch(part, command, member.probe("/readyz"))
        command, probe = standin(
            self._folder, self._fleet, crds, volcano, self._control, run_commands
        )
        self._launch(STANDIN, command, probe)

    def launch_controllers(self) -> None:
        # The garbage collector looks for new kinds only every 30 s, so the CRDs must come first.
        self._parts.wait_until_serving(STANDIN, self._parts.names())
        for part, member in self._servers.items():
            # It gives up if the API server isn't healthy within ten seconds.
            self._parts.wait_until_serving(part, self._parts.names())
            devices = member.name in self._with_devices
            command = [self._programs["kube-controller-manager"]]
            command += member.controller_flags(claims=devices)
            # Pods are refused until a controller has made this account.
            probe = member.probe("/api/v1/namespaces/default/serviceaccounts/default")
            self._launch(f"controllers/{member.name}", command, probe)
            if devices:
                port = free_port()
                command = [self._programs[_SCHEDULER], *member.scheduler_flags(port)]
                self._launch(f"scheduler/{member.name}", command, member.probe("/readyz", port))

    def wait_for_controllers(self) -> None:
        for member in self._servers.values():
            self._parts.wait_until_serving(f"controllers/{member.name}", self._parts.names())
        for name in self._with_devices:
            self._parts.wait_until_serving(f"scheduler/{name}", self._parts.names())

    def _launch(self, name: str, command: list[str], probe: Probe) -> None:
        self._parts.launch(name, command, probe, detach=self._detach)


class _Member:
    """One member's port, credentials and flags. Each has its own CA, as real clusters do."""

    def __init__(self, folder: Path, name: str, admission: Sequence[str] = ()) -> None:
        self.name, self._admission = name, admission
        self.home = folder / "members" / name
        self.kubeconfig = folders.kubeconfig(folder, name)
        self._port = free_port()
        authority = Authority(self.home, f"hyperfed-sandbox-{name}"[:64])
        self._server = authority.issue("kube-apiserver")
        self._admin = authority.issue("admin", group="system:masters")
        self._signer = authority.issue("service-accounts")
        write_private(self.kubeconfig, _kubeconfig(name, self._port, self._admin))

    def probe(self, path: str, port: int = 0) -> Probe:
        return Probe(port or self._port, path, self._admin)

    def api_server_flags(self, etcd: LocalEtcd) -> list[str]:
        plugins = ",".join(self._admission)
        return _flags(
            {
                "bind-address": "127.0.0.1",
                "advertise-address": "127.0.0.1",
                "secure-port": self._port,
                "endpoint-reconciler-type": "none",
                "tls-cert-file": self._server.cert,
                "tls-private-key-file": self._server.key,
                "client-ca-file": self._server.ca,
                "anonymous-auth": "false",
                "authorization-mode": "RBAC",
                "service-account-issuer": "https://kubernetes.default.svc",
                "service-account-key-file": self._signer.cert,
                "service-account-signing-key-file": self._signer.key,
                "service-cluster-ip-range": "10.96.0.0/16",
                "etcd-servers": etcd.endpoint,
                "etcd-cafile": etcd.client_tls.ca,
                "etcd-certfile": etcd.client_tls.cert,
                "etcd-keyfile": etcd.client_tls.key,
                "etcd-prefix": f"/{self.name}",
                # The cache needs progress notices, which etcd lacks before 3.4.31.
                "watch-cache": "false",
                # It taints new nodes as not ready, and nothing here would lift that taint.
                "disable-admission-plugins": "TaintNodesByCondition",
                **({"enable-admission-plugins": plugins} if plugins else {}),
                "allow-privileged": "true",
                "enable-priority-and-fairness": "false",
                "profiling": "false",
            }
        )

    def kubelet_flags(self, kubelets: Authority) -> list[str]:
        tls = kubelets.issue("kubelet-client", group=self.name, into=self.home)
        return _flags(
            {
                "kubelet-certificate-authority": tls.ca,
                "kubelet-client-certificate": tls.cert,
                "kubelet-client-key": tls.key,
            }
        )

    def controller_flags(self, *, claims: bool) -> list[str]:
        controllers = [*_CONTROLLERS, *(["resourceclaim-controller"] if claims else [])]
        return _flags(
            {
                "kubeconfig": self.kubeconfig,
                "controllers": ",".join(controllers),
                "service-account-private-key-file": self._signer.key,
                "root-ca-file": self._server.ca,
                # A leader would exit when its API server is away for long.
                "leader-elect": "false",
                "secure-port": 0,
                "kube-api-qps": 1000,
                "kube-api-burst": 2000,
                "flex-volume-plugin-dir": self.home,
            }
        )

    def scheduler_flags(self, port: int) -> list[str]:
        # There is no storage, so these would keep a pod with a volume claim waiting for ever.
        disabled = [{"name": "VolumeBinding"}, {"name": "VolumeZone"}]
        config = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "clientConnection": {"kubeconfig": str(self.kubeconfig), "qps": 1000, "burst": 2000},
            "leaderElection": {"leaderElect": False},
            "enableProfiling": False,
            "profiles": [{"plugins": {"multiPoint": {"disabled": disabled}}}],
        }
        write_private(path := self.home / "scheduler.yaml", yaml.safe_dump(config))
        return _flags(
            {
                "config": path,
                # It serves only its health checks to anyone, since it is given no way to authorize.
                "bind-address": "127.0.0.1",
                "secure-port": port,
                "tls-cert-file": self._server.cert,
                "tls-private-key-file": self._server.key,
            }
        )


def _flags(flags: Mapping[str, object]) -> list[str]:
    return [f"--{name}={value}" for name, value in flags.items()]


def _kubeconfig(name: str, port: int, admin: TlsFiles) -> str:
    def data(path: Path) -> str:
        return base64.b64encode(path.read_bytes()).decode()

    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority-data": data(admin.ca)}
    user = {"client-certificate-data": data(admin.cert), "client-key-data": data(admin.key)}
    return yaml.safe_dump(
        {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": name, "cluster": cluster}],
            "users": [{"name": f"{name}-admin", "user": user}],
            "contexts": [{"name": name, "context": {"cluster": name, "user": f"{name}-admin"}}],
            "current-context": name,
        }
    )
