"""Tests that a job's bundle gets into its pods, with real processes and the agent's chart."""

import hashlib
import os
import random
import time
from pathlib import Path

import psutil
import pytest
import yaml

from hyperfed import Client
from hyperfed.bundles import delivery
from hyperfed.bundles.packing import pack
from hyperfed.errors import HyperfedError, InvalidError
from hyperfed.kube import KubeClient, KubeError, pod_exec
from tests.deploy.releases import CHARTS, Namespace
from tests.e2e.builders import nodes
from tests.e2e.charted import AGENT
from tests.e2e.federation import PATIENCE, federation
from tests.sdk.bundles.folders import fill
from tests.services.bundles.archives import using
from tests.support import until

pytestmark = pytest.mark.long
MIB = 1 << 20
LARGE = 32 * MIB
"""More than the buffers on the way can hold."""


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workdir")
    with federation(folder, {"west": [nodes(2)]}, run_commands=True) as running:
        yield running


@pytest.fixture
def fed(own):
    yield own
    own.reset()
    assert not own.new_tracebacks()


def job(name, digest, script="sha256sum data", pods=1):
    container = {"name": "main", "image": "any", "command": ["sh", "-c", script]}
    template = {"spec": {"restartPolicy": "Never", "containers": [container]}}
    spec = {"tasks": [{"name": "worker", "replicas": pods, "template": template}]}
    obj = {"apiVersion": "batch.volcano.sh/v1alpha1", "kind": "Job", "metadata": {"name": name}}
    return using(obj | {"spec": spec}, digest)


def upload(fed, folder, size, **where):
    """Gives the bundle's digest, and the line that `sha256sum data` prints in a copy of it."""
    data = random.Random(str(folder)).randbytes(size)
    with pack(fill(folder / "code", {"data": data})) as bundle:
        fed.hub.upload_bundle(bundle, **where)
    return bundle.digest, f"{hashlib.sha256(data).hexdigest()}  data"


def output(fed, applied):
    fed.reaches(applied, "Completed")
    return [line.text for line in fed.hub.logs(applied)]


def test_every_pod_starts_in_a_copy(fed, tmp_path):
    digest, line = upload(fed, tmp_path, MIB)
    assert output(fed, fed.apply(job("copies", digest, pods=3))) == [line] * 3


def test_a_pod_that_comes_later_gets_it_too(fed, tmp_path):
    digest, line = upload(fed, tmp_path, 1000)
    running = fed.start(job("grows", digest, "sha256sum data; exec sleep 600"))
    fed.apply(job("grows", digest, "sha256sum data; exec sleep 600", pods=2))
    until(lambda: [each.text for each in fed.hub.logs(running)] == [line] * 2)


def test_it_passes_pod_security_a_limit_range_and_a_quota_that_the_job_fills(fed, tmp_path):
    strict = Namespace(fed.box.kubeconfig("west"), "strict").create()
    strict.kubectl("create", "quota", "full", "--hard=requests.cpu=2,limits.memory=1Gi")
    limits = [{"type": "Container", "min": {"cpu": "1"}, "default": {"cpu": "4"}}]
    ranged = {"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "range"}}
    strict.kubectl("create", "-f-", given=ranged | {"spec": {"limits": limits}})
    until(lambda: strict.kubectl("get", "quota", "full", "-o=jsonpath={.status.used}"))
    digest, line = upload(fed, tmp_path, 1000, namespace="strict")
    obj = job("strict", digest)
    obj["metadata"]["namespace"] = "strict"
    obj["spec"]["tasks"][0]["template"]["spec"]["containers"][0] |= {
        "resources": {"limits": {"cpu": "2", "memory": "1Gi"}},
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True,
            "runAsNonRoot": True,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    assert output(fed, fed.apply(obj)) == [line]


def cached(fed, digest):
    name = f"default.{digest.removeprefix('sha256:')}.tar.gz"
    return fed.box.folder / "agents/west" / f"{AGENT}-0" / "volumes/bundles" / name


def catch(fed, part, moment):
    """Freeze the part as soon as `moment` holds, which is too brief for `until`."""
    process, deadline = psutil.Process(fed.box.pid(part)), time.monotonic() + PATIENCE
    while not moment():
        assert time.monotonic() < deadline
        time.sleep(0.002)
    process.suspend()


@pytest.mark.parametrize(
    ("part", "damage"), [("hub", False), ("agent/west", False), ("agent/west", True)]
)
def test_a_kill_during_the_download_leaves_the_right_bytes(fed, tmp_path, part, damage):
    digest, line = upload(fed, tmp_path, LARGE)
    applied, file = fed.apply(job("download", digest)), cached(fed, digest)
    catch(fed, part, lambda: file.exists() and file.stat().st_size > MIB)
    fed.box.kill(part)
    assert file.stat().st_size < LARGE
    with file.open("r+b", buffering=0) as begun:
        begun.write(b"damage" if damage else b"")
        fed.revive()
        assert output(fed, applied) == [line]
        resumed = os.fstat(begun.fileno()).st_nlink == 1
    assert resumed != damage


def test_a_kill_of_the_agent_during_the_transfer_leaves_the_right_bytes(fed, tmp_path):
    digest, line = upload(fed, tmp_path, LARGE)
    applied = fed.apply(job("transfer", digest))
    pods = Path(psutil.Process(fed.box.pid("standin")).environ()["TMPDIR"])
    volume = f"pod-*/volumes/{delivery.NAME}"
    catch(fed, "agent/west", lambda: any(pods.glob(f"{volume}/part-*/workdir/data")))
    fed.box.kill("agent/west")
    until(lambda: not any(pods.glob(f"{volume}/*")))
    assert fed["west"].pods("transfer")[0]["status"]["phase"] == "Pending"
    fed.revive()
    assert output(fed, applied) == [line]


def test_a_kill_of_the_hub_during_the_upload_leaves_no_job_or_the_right_one(fed, tmp_path):
    def kill(sent, total):
        if sent > total / 2 and fed.box.pid("hub"):
            fed.box.kill("hub")

    data = random.Random(1).randbytes(LARGE)
    with pack(fill(tmp_path / "code", {"data": data})) as bundle:
        with Client(fed.box.config, timeout=2) as hasty, pytest.raises(HyperfedError):
            hasty.upload_bundle(bundle, progress=kill)
        fed.revive()
        with pytest.raises(InvalidError, match="has no bundle"):
            fed.apply(job("upload", bundle.digest))
        assert fed.hub.upload_bundle(bundle)
    line = f"{hashlib.sha256(data).hexdigest()}  data"
    assert output(fed, fed.apply(job("upload", bundle.digest))) == [line]


def test_a_job_whose_bundle_is_lost_frees_its_nodes_and_says_why(fed, tmp_path):
    def files():
        return {file for file in fed.box.folder.glob("hub/bundles/**/*") if file.is_file()}

    before = files()
    digest, _ = upload(fed, tmp_path, 1000)
    [file] = files() - before
    file.unlink()
    fed.waiting(fed.apply(job("lost", digest)), "is missing from the hub's bundle store")
    until(lambda: not fed["west"].pods("lost"))


async def test_the_charts_policy_keeps_the_agent_out_of_other_containers(fed, tmp_path):
    spec = job("other", "", "exec sleep 600")["spec"]["tasks"][0]["template"]["spec"]
    fed["west"].create({"kind": "Pod", "metadata": {"name": "other"}, "spec": spec})
    until(lambda: fed["west"].get("Pod", "other")["status"]["phase"] == "Running")
    config = yaml.safe_load(fed.box.kubeconfig("west").read_text())
    token = Namespace(fed.box.kubeconfig("west"), AGENT).kubectl("create", "token", AGENT)
    config["users"][0]["user"] = {"token": token.strip()}
    (as_agent := tmp_path / "kubeconfig").write_text(yaml.safe_dump(config))

    async def enter(kubeconfig, container):
        async with (
            await KubeClient.open(kubeconfig) as kube,
            pod_exec(kube, "default", "other", ["echo", "in"], container=container) as process,
        ):
            return (await process.communicate()).stdout

    assert await enter(fed.box.kubeconfig("west"), "main") == b"in\n"
    for container in ("main", ""):
        with pytest.raises(KubeError, match="may exec only into the init container") as refused:
            await enter(as_agent, container)
        assert refused.value.status == 403


def test_an_agent_without_the_right_gets_no_such_job(fed, tmp_path):
    """It comes last, since it leaves the agent so."""
    cluster = Namespace(fed.box.kubeconfig("west"), AGENT)
    upgrade = ("upgrade", AGENT, CHARTS / "agent", "--reuse-values", "--disable-openapi-validation")
    cluster.helm(*upgrade, "--set=workdirAccess=None")
    fed.restart("agent/west")
    digest, _ = upload(fed, tmp_path, 1000)
    fed.waiting(fed.apply(job("no-right", digest)), "the chart's value workdirAccess")
