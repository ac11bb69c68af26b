"""Runs `make test-image`. The name of this file keeps it out of the other runs.

Both charts are installed with their default values, apart from the hub's address.
"""

import json
import shlex
import shutil
import tomllib
from contextlib import ExitStack

import pytest
import yaml

from hyperfed import Client
from hyperfed.fleet import Fleet
from hyperfed_agent.journal.pages import LABEL, Page, Pages
from hyperfed_sandbox.members import local_members
from hyperfed_sandbox.standin.node.kubelet import RUN_SECONDS
from tests.deploy.pods import pod_address
from tests.deploy.releases import Namespace, run
from tests.e2e.builders import GPU, gang, group, hyperjob, manifest, nodes, queue
from tests.e2e.charted import AGENT
from tests.e2e.install.test_installation import Site
from tests.image.build import TAG, Image
from tests.image.pods import ImagePod
from tests.support import ROOT, until

pytestmark = pytest.mark.timeout(900)
MEMBERS = ("west", "east")
PATIENCE = 180


class ImageSite(Site):
    def __init__(self, folder, kubeconfigs, stack):
        super().__init__(folder, kubeconfigs, stack)
        self.image = Image.unpack(stack)
        self.members = {"west": self.member, "east": Namespace(kubeconfigs["east"], AGENT).create()}
        self.agents = {}
        self._serial = iter(range(1000))

    def pod(self, namespace, workload, **options):
        folder = self.folder / "pods"
        pod = ImagePod(self.image, namespace, workload, folder, hosts=self.hosts, **options)
        self._stack.callback(pod.remove)
        return pod

    def start(self, pod):
        super().start(pod)
        self._stack.callback(pod.remove)  # Killing runc would leave the container.
        return pod

    def start_hub(self):
        address = pod_address()
        self.install_hub(image=TAG, address=f"{address}:7443")
        pods = [
            self.pod(self.control, "hyperfed-etcd", index=index, address=own)
            for index, own in enumerate(self.hosts.values())
        ]
        self.hub = self.pod(self.control, "hyperfed", address=address)
        self.ready(*list(map(self.start, [*pods, self.hub])))
        self.config = self.folder / "admin.yaml"
        self.config.write_text(self.execute(self.hub.exec("cat", "/var/lib/hyperfed/config.yaml")))

    def join(self, name):
        program, *words = shlex.split(self.execute(self.hub.command("cluster", "join", name)))
        run(program, *words, "--kubeconfig", self.members[name].kubeconfig)
        self.start_agent(name)

    def start_agent(self, name):
        self.agents[name] = self.start(
            self.pod(self.members[name], AGENT, index=next(self._serial))
        )
        self.ready(self.agents[name])

    def stop(self, pod):
        """As a kubelet does: runc passes SIGTERM on to the container's first process."""
        self.processes[pod.name].terminate()
        assert self.processes[pod.name].wait(30) == 0

    def jobs(self, name):
        listed = self.members[name].kubectl_anywhere("get", "vcjob", "-A", "-o", "json")
        return {job["metadata"]["name"]: job for job in json.loads(listed)["items"]}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("image")
    closed = nodes(1, taints=[{"key": "closed", "effect": "NoSchedule"}])
    pool = {"count": 16, "resources": {"cpu": "96", "memory": "1Ti", GPU: "8"}}
    clusters = [
        {"name": "home", "nodes": [closed]},
        *({"name": n, "nodes": [pool]} for n in MEMBERS),
    ]
    fleet = Fleet.model_validate({"clusters": clusters})
    with local_members(folder / "clusters", fleet) as kubeconfigs, ExitStack() as stack:
        site = ImageSite(folder, kubeconfigs, stack)
        site.start_hub()
        for name in MEMBERS:
            site.join(name)
        yield site
    for log in folder.glob("pods/*/log"):
        for fault in ("Traceback", "is forbidden", "Read-only file system", "Permission denied"):
            assert fault not in log.read_text(), log


@pytest.fixture
def hub(site):
    with Client(site.config) as hub:
        until(lambda: [c.status.phase for c in hub.list("cluster")] == ["Ready"] * 2, PATIENCE)
        yield hub


def completed(hub, job):
    """The GPUs that ran in each cluster."""
    gpus = dict.fromkeys(MEMBERS, 0)
    for child in hub.wait(job, condition="Completed", timeout=PATIENCE).status.children:
        assert child.phase == "Completed", child
        gpus[child.cluster] += 8 * child.replicas
    return gpus


def test_the_pods_run_unprivileged_on_a_read_only_root(site):
    for pod in (site.hub, site.agents["west"]):
        status = site.execute(pod.exec("cat", "/proc/1/status"))
        assert "Uid:\t65532\t" in status
        assert "CapEff:\t0000000000000000" in status
        mounts = [
            line.split() for line in site.execute(pod.exec("cat", "/proc/mounts")).splitlines()
        ]
        assert [options.split(",")[0] for _, at, _, options, *_ in mounts if at == "/"] == ["ro"]


def test_the_image_has_every_file_of_the_packages_and_can_import_them(site):
    [installed] = site.image.root.glob("opt/hyperfed/lib/*/site-packages")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    modules = []
    for package in map(
        ROOT.joinpath, project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    ):
        files = [f.relative_to(package.parent) for f in package.rglob("*.*") if f.suffix != ".pyc"]
        assert [file for file in files if not (installed / file).exists()] == []
        sources = (file for file in files if file.suffix == ".py" and file.stem[:2] != "__")
        modules += [".".join(file.with_suffix("").parts) for file in sources]
    site.execute(site.hub.exec("python", "-c", f"import {', '.join(modules)}"))


def test_the_large_example_runs_by_kubectl(site, hub):
    site.user.kubectl("apply", "-f", "examples/large-job.yaml")
    site.user.kubectl("wait", "hj/pretrain", "--for=condition=Completed", f"--timeout={PATIENCE}s")
    gpus = completed(hub, "hj/pretrain")
    assert (sum(gpus.values()), all(gpus.values())) == (200, True)


def test_that_example_fills_both_clusters_at_256_gpus(site, hub):
    job = yaml.safe_load((ROOT / "examples/large-job.yaml").read_text())
    [trainer] = job["spec"]["replicatedJobs"]
    job["metadata"]["name"], trainer["splitPolicy"]["accelerators"] = "whole-fleet", 256
    trainer["templateSpec"]["tasks"][0]["replicas"] = 32
    assert completed(hub, hub.apply(job)[-1]) == {"west": 128, "east": 128}
    assert "whole-fleet-trainer" in site.execute(site.hub.command("tree", "hj/whole-fleet"))


def test_a_split_job_runs_in_a_queue_that_only_the_hub_has(site, hub):
    job = gang("split", group("g", 25, split=200, seconds=5, queue="research"))
    gpus = completed(hub, hub.apply(queue("research", 256), job)[-1])
    assert (sum(gpus.values()), all(gpus.values())) == (200, True)
    for name in MEMBERS:
        [child] = [job for key, job in site.jobs(name).items() if key.startswith("split-")]
        assert child["spec"]["queue"] == "research"


def test_a_secret_travels_once_the_members_owner_names_its_namespace(site, hub):
    west = site.members["west"]
    assert not Namespace(west.kubeconfig, "default").allows(f"{AGENT}:{AGENT}", "get", "secrets")
    volumes = [{"name": "login", "secret": {"secretName": "login"}}]
    login = manifest("v1", "Secret", "login", stringData={"password": "open"})
    job = hub.apply(login, hyperjob("needy", on="west", seconds=0, pod={"volumes": volumes}))[-1]
    until(lambda: "secretNamespaces" in site.execute(site.hub.command("describe", "hj/needy")))
    values = ("--reset-then-reuse-values", "--set", "secretNamespaces={default}")
    west.helm("upgrade", AGENT, "deploy/agent", *values)
    site.stop(site.agents["west"])
    site.start_agent("west")
    assert completed(hub, job) == {"west": 8, "east": 0}


def test_no_job_runs_beside_the_agents_credential(site, hub):
    job = hub.apply(hyperjob("prying", on="west"), namespace=AGENT)[-1]
    until(lambda: f"doesn't allow the namespace {AGENT}" in str(hub.get(job).status.waiting))
    hub.delete(job)


def test_an_end_that_only_a_lost_agent_pod_saw_reaches_the_hub(site, hub):
    east = Namespace(site.members["east"].kubeconfig, "default")
    job = hub.apply(hyperjob("once", on="east"))[-1]
    hub.wait(job, condition="Running", timeout=PATIENCE)
    site.stop(site.hub)
    east.kubectl("annotate", "--overwrite", "pod/once-g-0-worker-0", f"{RUN_SECONDS}=0")
    until(lambda: site.jobs("east")["once-g-0"]["status"]["state"]["phase"] == "Completed")
    until(lambda: any(r.ended and r.ref.name == "once-g-0" for r in journal(site.members["east"])))
    site.agents["east"].remove()
    shutil.rmtree(site.agents["east"].volume("state"))
    east.kubectl("delete", "vcjob/once-g-0")
    site.start_agent("east")
    site.ready(site.start(site.hub))
    with Client(site.config) as hub:
        assert completed(hub, job) == {"west": 0, "east": 8}
    assert "once-g-0" not in site.jobs("east")


def journal(namespace):
    listed = json.loads(namespace.kubectl("get", "configmaps", "-l", LABEL, "-o", "json"))
    return Pages(map(Page.read, listed["items"])).records.values()
