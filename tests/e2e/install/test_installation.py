"""Follows docs/how-to/install.md: helm installs both charts, and their pods run as processes."""

import json
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from hyperfed import Client
from hyperfed.fleet import Fleet
from hyperfed_sandbox.members import local_members
from hyperfed_services.runtime.processes import spawn
from tests.deploy.pods import Pod, pod_address
from tests.deploy.releases import Namespace, run, workloads
from tests.e2e import command
from tests.e2e.builders import hyperjob, manifest, nodes, queue
from tests.e2e.charted import AGENT
from tests.support import until

pytestmark = pytest.mark.long

_ETCD_HOSTS = [f"hyperfed-etcd-{n}.hyperfed-etcd.hyperfed.svc" for n in range(3)]
_BRIDGE = {"kinds": ["hyperjob", "queue", "propagationpolicy"], "namespaces": ["default"]}


class Site:
    """A control cluster and a member, and the kubelet that they lack."""

    def __init__(self, folder, kubeconfigs, stack):
        self.folder, self._stack = folder, stack
        self.control = Namespace(kubeconfigs["home"], "hyperfed").create()
        self.member = Namespace(kubeconfigs["west"], AGENT).create()
        self.user = Namespace(kubeconfigs["home"], "default")
        self.hosts = {host: pod_address() for host in _ETCD_HOSTS}
        self.processes = {}

    def install_hub(self, **values):
        with ThreadPoolExecutor() as pool:
            helm = pool.submit(self.control.install, "hub", "--timeout=90s", **values)
            pending = "--field-selector=status.phase=Pending"
            waiting = ("get", "pods", pending, "-l", "job-name=hyperfed-keys", "-o", "name")
            name = until(lambda: self.control.kubectl(*waiting).strip() or helm.done())
            assert name is not True, helm.result()
            self.execute(self.pod(self.control, "hyperfed-keys").command())
            ended = json.dumps({"status": {"phase": "Succeeded"}})
            self.control.kubectl("patch", name, "--subresource=status", "-p", ended)
            return helm.result()

    def pod(self, namespace, workload, **options):
        return Pod(namespace, workload, self.folder / "pods", hosts=self.hosts, **options)

    def start(self, pod):
        process = self._stack.enter_context(spawn(pod.command(), log=pod.folder / "log"))
        self._stack.callback(process.kill)
        self.processes[pod.name] = process
        return pod

    def ready(self, *pods):
        for pod in pods:

            def passes(pod=pod):
                if self.processes[pod.name].poll() is not None:
                    raise RuntimeError(f"{pod.name} ended: {(pod.folder / 'log').read_text()}")
                return pod.passes("readinessProbe") and pod.passes("livenessProbe")

            until(passes, 120)

    def execute(self, words):
        done = subprocess.run(words, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def keys(self):
        return self.control.kubectl("get", "secret/hyperfed-keys", "-o", "jsonpath={.data}")

    def complete(self, name):
        settings = manifest("v1", "ConfigMap", name, data={"rate": "1"})
        job = hyperjob(
            name, seconds=0, pod={"volumes": [{"name": "s", "configMap": {"name": name}}]}
        )
        for obj in (settings, job):
            self.user.kubectl("apply", "-f-", given=obj)
        self.user.kubectl("wait", f"hj/{name}", "--for=condition=Completed", "--timeout=120s")
        assert "west" in self.user.kubectl("get", "hj", name)
        until(
            lambda: "Placed" in self.user.kubectl("describe", "hj", name).partition("\nEvents:")[2]
        )
        self.user.kubectl("delete", "hj", name, "--timeout=60s")
        until(lambda: not self.member.kubectl_anywhere("get", "vcjob", "-A", "-o", "name"))


@pytest.fixture
def site(tmp_path):
    # The control cluster has a Volcano of its own, and no node that would take the Job's pod.
    closed = nodes(1, taints=[{"key": "closed", "effect": "NoSchedule"}])
    clusters = [{"name": "home", "nodes": [closed]}, {"name": "west", "nodes": [nodes(2)]}]
    fleet = Fleet.model_validate({"clusters": clusters})
    with local_members(tmp_path / "clusters", fleet) as kubeconfigs, ExitStack() as stack:
        yield Site(tmp_path, kubeconfigs, stack)
    for log in tmp_path.glob("pods/*/log"):
        assert "Traceback" not in log.read_text(), log
        assert "is forbidden" not in log.read_text(), log


@pytest.mark.timeout(600)
@pytest.mark.parametrize("apart", [False, True], ids=["whole", "apart"])
def test_install_join_run_and_restore(site, apart):
    control, member = site.control, site.member
    # A Service's address is that of its first pod.
    api, gateway = ("hyperfed-api", "hyperfed-gateway") if apart else ("hyperfed", "hyperfed")
    addresses = {name: pod_address() for name in (api, gateway)}
    values = {
        "image": "registry.example/hyperfed:1",
        "address": f"{addresses[api]}:7443",
        "apart": {"enabled": apart, "gatewayAddress": f"{addresses[gateway]}:7443"},
        "bridge": _BRIDGE,
    }
    assert f"deploy/{api} -- hyperfed cluster join" in site.install_hub(**values)
    pods = [
        site.pod(control, "hyperfed-etcd", index=index, address=site.hosts[host])
        for index, host in enumerate(_ETCD_HOSTS)
    ]
    names = workloads(control.objects()).keys() - {"hyperfed-etcd"}
    hubs = {name: site.pod(control, name, address=addresses.get(name)) for name in names}
    pods += [*hubs.values(), *([] if apart else [site.pod(control, api, index=1)])]
    site.ready(*list(map(site.start, pods)))

    program, *words = shlex.split(site.execute(hubs[api].command("cluster", "join", "west")))
    run(program, *words, "--kubeconfig", member.kubeconfig, "--set", "allowNamespaces={default}")
    first = site.start(site.pod(member, AGENT))
    site.ready(first)
    second = site.start(site.pod(member, AGENT, index=1))
    site.ready(second)
    site.user.kubectl_anywhere("apply", "-f-", given=queue("research", 8))
    site.complete("first")
    with Client(hubs[api].volume("data") / "config.yaml") as hub:
        assert hub.config.hubs == (values["address"],)
        assert until(lambda: [item.name for item in hub.list("queue") if item.name == "research"])

    # The second pod has never used the token.
    site.processes[first.name].terminate()
    site.complete("second")

    # A token of the control cluster is known to the hub.
    token = site.user.kubectl("create", "token", "default", "--audience=hyperfed").strip()
    config = hubs[api].volume("data") / "config.yaml"
    grant = ("token", "create", "reader", "--service-account=default/default", "--role=viewer")
    command.run("--config", config, *grant)
    own = config.with_name("own.yaml")
    own.write_text(config.read_text().replace(hub.config.token, token))
    assert "viewer" in site.execute(
        hubs[api].command("--config", "/var/lib/hyperfed/own.yaml", "whoami")
    )

    backup, keys_folder = site.folder / "hub.backup", hubs[api].volume("keys")
    command.run("--config", config, "backup", backup)
    for pod in pods[len(_ETCD_HOSTS) :]:
        site.processes[pod.name].terminate()
        site.processes[pod.name].wait(60)
    command.run(
        *("restore", backup, "--force", "--data-dir", site.folder / "own"),
        *("--pki-dir", keys_folder),
        *("--etcd", f"https://{pods[0].address}:2379", "--etcd-ca", keys_folder / "etcd-ca.crt"),
        *("--etcd-cert", keys_folder / "etcd-client.crt"),
        *("--etcd-key", keys_folder / "etcd-client.key"),
    )
    site.ready(*list(map(site.start, pods[len(_ETCD_HOSTS) :])))
    site.complete("third")


def test_upgrade_and_uninstall_keep_the_keys_and_the_crds(site):
    control = site.control
    site.install_hub(bridge=_BRIDGE)
    keys = site.keys()
    site.install_hub(bridge=_BRIDGE, extraArgs=["--retention=7d"])
    assert site.keys() == keys
    words = ("upgrade", "hyperfed", "deploy/hub", "--set", "etcd.replicas=5")
    assert "must stay 3" in control.helm(*words, status=1)
    control.helm("uninstall", "hyperfed")
    assert site.keys() == keys
    notes = "jsonpath={.metadata.annotations}"
    assert "keep" in control.kubectl("get", "crd/hyperjobs.training.volcano.sh", "-o", notes)
    assert "helm" not in control.kubectl("get", "crd/queues.scheduling.volcano.sh", "-o", notes)
