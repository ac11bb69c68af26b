"""Runs a sandbox whose agents and bridge have their charts' accounts, rights and arguments."""

from concurrent.futures import ThreadPoolExecutor

from hyperfed_sandbox import Sandbox
from hyperfed_sandbox.members import CONTROL, STANDIN
from hyperfed_services.runtime.processes import free_port
from tests.deploy.pods import Pod
from tests.deploy.releases import Namespace

AGENT = "hyperfed-agent"
_TRAINERS = {"group": "example.com", "resource": "trainers"}
_QUICKLY = "--disable-openapi-validation"  # test_charts.py has the API server do that.


class ChartedSandbox(Sandbox):
    allow_exec = False

    def _hub_command(self, address, etcd):
        command = super()._hub_command(address, etcd)
        if "--kubeconfig" not in command:
            return command
        self._parts.wait_until_serving(STANDIN, self.parts())
        namespace = Namespace(self.kubeconfig(CONTROL), "hyperfed").create()
        # The sandbox supplies the keys and etcd. test_installation.py takes those from the chart.
        namespace.kubectl("create", "secret", "generic", "hyperfed-keys", "--from-literal=none=")
        bridge = {"kinds": ["all"], "definedKinds": [_TRAINERS | {"kind": "Trainer"}]}
        bridge["secretNamespaces"] = ["default"]
        namespace.install("hub", _QUICKLY, keys={"create": False}, bridge=bridge)
        pod = Pod(namespace, "hyperfed", self.folder / "hub")
        own = command[command.index("hub") : command.index("--kubeconfig")]
        charts = [word for word in pod.command() if word.startswith(("--in-cluster", "--bridge"))]
        # The sandbox's paths may lie under /tmp, which in the pod is a volume.
        return [*pod.command("hub"), *map(str, own[1:]), *charts]

    def _register(self, fleet, address):
        parts = [part for part, _ in super()._register(fleet, address)]
        with ThreadPoolExecutor() as pool:
            commands = pool.map(lambda cluster: self._agent(cluster, address), fleet.clusters)
            return list(zip(parts, commands, strict=True))

    def _agent(self, cluster, address):
        token = self.folder / "agents" / f"{cluster.name}.token"
        namespace = Namespace(self.kubeconfig(cluster.name), AGENT).create()
        namespace.install(
            "agent",
            _QUICKLY,
            hubs=[address],
            joinToken=token.read_text(),
            gangScheduler=cluster.gang_scheduler,
            topologyLabels=cluster.topology if cluster.topology_source == "Labels" else [],
            definedKinds=[_TRAINERS],
            secretNamespaces=["*"],  # Tests send Secrets to namespaces that the hub makes.
            allowExec=self.allow_exec,
            ports={"health": free_port()},
        )
        pod = Pod(namespace, AGENT, token.with_suffix(""), address="127.0.0.1")
        # So that a test can hand the agent a new token.
        token.unlink()
        token.symlink_to(pod.volume("join") / "token")
        return pod.command()
