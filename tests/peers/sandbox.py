"""Starts a sandbox whose members run the real programs, each as a part `peer/CLUSTER/PROGRAM`."""

import json
from contextlib import closing
from pathlib import Path

import yaml

from hyperfed_sandbox.probes import Probe
from hyperfed_services.runtime.pki import Authority
from hyperfed_services.runtime.processes import free_port
from hyperfed_services.runtime.programs import find_programs
from tests.e2e.builders import vcjob
from tests.e2e.charted import ChartedSandbox
from tests.e2e.member import Member
from tests.peers import programs, webhooks
from tests.peers.crds import member_crds
from tests.peers.programs import CONTROLLERS, MPI_OPERATOR, SCHEDULER, TRAINING_OPERATOR, WEBHOOKS

# The actions and plugins of a default installation.
_ACTIONS = ("enqueue", "allocate", "backfill")
_TIERS = (
    ("priority", "gang", "conformance"),
    ("overcommit", "drf", "predicates", "proportion", "nodeorder", "binpack"),
)
_CONTROLLERS = ("job", "pg", "queue", "gc")
_CLIENT = {"kube-api-qps": 1000, "kube-api-burst": 2000}
_NO_LEADER = {"leader-elect": "false"}


class PeerSandbox(ChartedSandbox):
    operator = TRAINING_OPERATOR
    """It runs in every member if it can. The two operators can't share a cluster's MPIJobs."""

    def up(self, fleet, **options):
        programs.check(programs.FOLDER)
        self._operator = None if programs.why_not(self.operator) else self.operator
        crds = member_crds(
            programs.FOLDER,
            training_operator=self._operator == TRAINING_OPERATOR,
            mpi_operator=self._operator == MPI_OPERATOR,
        )
        folder = self.folder.with_name(f"{self.folder.name}-crds")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "crds.yaml").write_text("\n---\n".join(map(json.dumps, crds)))
        super().up(fleet, **options | {"volcano": False, "crds": folder})

    def _join(self, fleet, address, *, detach):
        members = [_Peers(self, self._parts, cluster, detach) for cluster in fleet.clusters]
        for member in members:
            member.launch(self._operator)
        for member in members:
            member.wait()
        super()._join(fleet, address, detach=detach)


class MpiSandbox(PeerSandbox):
    """Of one cluster only, since mpi-operator's health port is fixed."""

    operator = MPI_OPERATOR


class _Peers:
    """The programs of one member. Metrics, health and profiling ports are all off."""

    def __init__(self, box, parts, cluster, detach):
        self._parts, self._cluster, self._detach = parts, cluster, detach
        self._kubeconfig = box.kubeconfig(cluster.name)
        self._home = box.folder / "members" / cluster.name / "peers"
        self._authority = Authority(self._home, "hyperfed-peers")
        self._launched = []

    def launch(self, operator):
        self._volcano()
        scheduler = find_programs("kube-scheduler")["kube-scheduler"]
        self._start("kube-scheduler", _NO_LEADER | {"secure-port": 0}, program=scheduler)
        if operator == TRAINING_OPERATOR:
            self._training_operator()
        elif operator == MPI_OPERATOR:
            gang = self._cluster.operator_gang_scheduler
            self._start(MPI_OPERATOR, {"gang-scheduling": gang, "lock-namespace": "default"})

    def wait(self):
        for part in self._launched:
            self._parts.wait_until_serving(part, self._launched)
        jobs = "/apis/batch.volcano.sh/v1alpha1/namespaces/default/jobs?dryRun=All"
        with self._admin() as admin:

            def ready():
                # The scheduler makes the root queue, the controller opens the default one, and
                # only the webhooks give the job a scheduler's name and accept it.
                spec = admin.request("POST", jobs, vcjob("probe"))[1].get("spec", {})
                return bool(admin.get("Queue", "root") and spec.get("schedulerName"))

            self._parts.wait_until(ready, self._part(CONTROLLERS), self._launched)

    def _volcano(self):
        port, tls = free_port(), self._authority.issue("volcano")
        self._create(*webhooks.volcano(port, tls.ca))
        serving = {
            "listen-address": "127.0.0.1",
            "port": port,
            "webhook-url": f"https://127.0.0.1:{port}",
            "tls-cert-file": tls.cert,
            "tls-private-key-file": tls.key,
            "ca-cert-file": tls.ca,
            "enabled-admission": ",".join(webhooks.VOLCANO),
        }
        self._start(WEBHOOKS, serving | _CLIENT)
        controllers = ",".join(f"+{name}-controller" for name in _CONTROLLERS)
        self._start(CONTROLLERS, {"controllers": controllers} | _NO_LEADER | _CLIENT)
        scheduling = {"scheduler-conf": self._scheduler_conf(), "cache-dumper": "false"}
        # A socket's path may have about 100 bytes, so this one is relative to the logs.
        sockets = {"DEBUG_SOCKET_DIR": f"{self._cluster.name}-sockets"}
        self._start(SCHEDULER, scheduling | _NO_LEADER | _CLIENT, env=sockets)

    def _scheduler_conf(self):
        if (given := programs.FOLDER / "volcano-scheduler.conf").exists():
            return given
        tiers = [{"plugins": [{"name": name} for name in tier]} for tier in _TIERS]
        # The scheduler reads it again whenever anything in its folder changes.
        path = self._home / "scheduler" / "volcano-scheduler.conf"
        path.parent.mkdir()
        path.write_text(yaml.safe_dump({"actions": ", ".join(_ACTIONS), "tiers": tiers}))
        return path

    def _training_operator(self):
        certs = Path("k8s-webhook-server", "serving-certs")
        (self._home / certs).mkdir(parents=True)
        port, tls = free_port(), self._authority.issue("tls", into=self._home / certs)
        # It serves the certificate under TMPDIR, but first waits for a file at this fixed path.
        ("/tmp" / certs).mkdir(parents=True, exist_ok=True)
        if not (awaited := "/tmp" / certs / "tls.crt").exists():
            awaited.touch()
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "webhook-cert"}}
        self._create(secret, *webhooks.kubeflow(port, tls.ca))
        flags = {
            "gang-scheduler-name": self._cluster.operator_gang_scheduler,
            "webhook-server-port": port,
            "webhook-secret-name": "webhook-cert",
            "metrics-bind-address": 0,
            "health-probe-bind-address": 0,
        }
        self._start(
            TRAINING_OPERATOR,
            flags | _CLIENT,
            Probe(port, next(iter(webhooks.KUBEFLOW)), tls),
            env={"TMPDIR": self._home, "MY_POD_NAMESPACE": "kube-system"},
            more=[f"--enable-scheme={kind}" for kind in ("mpijob", "pytorchjob", "tfjob")],
        )

    def _start(self, name, flags, probe=None, *, env=(), more=(), program=None):
        kubeconfig = "kubeConfig" if name == MPI_OPERATOR else "kubeconfig"
        command = [
            # mpi-operator would prefer the variable to its flag.
            *("env", "-u", "KUBECONFIG", *(f"{key}={value}" for key, value in dict(env).items())),
            program or programs.FOLDER / name,
            *(
                f"--{key}={value}"
                for key, value in ({kubeconfig: self._kubeconfig} | flags).items()
            ),
            *more,
        ]
        self._parts.launch(self._part(name), command, probe, detach=self._detach)
        self._launched.append(self._part(name))

    def _part(self, program):
        return f"peer/{self._cluster.name}/{program}"

    def _admin(self):
        return closing(Member(self._cluster.name, self._kubeconfig, self._home))

    def _create(self, *objects):
        with self._admin() as admin:
            for obj in objects:
                core = obj["apiVersion"] == "v1"
                root = "/api/v1/namespaces/kube-system" if core else f"/apis/{obj['apiVersion']}"
                status, answer = admin.request("POST", f"{root}/{obj['kind'].lower()}s", obj)
                assert status == 201, answer
