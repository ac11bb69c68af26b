"""A federation of the released version is upgraded part by part while its jobs run."""

import io
import json
import os
import subprocess
import tarfile

import pytest

from hyperfed_sandbox import Sandbox
from tests.e2e import command
from tests.e2e.builders import (
    gang,
    group,
    hyperjob,
    manifest,
    nodes,
    propagation,
    queue,
    tfjob,
    tuned,
    vcjob,
)
from tests.e2e.federation import federation
from tests.support import ROOT, until

RELEASE = "a86b07d"
_SOURCES = ("cli", "sandbox", "services", "member_agent", "hub", "sdk")

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]


@pytest.fixture
def released(tmp_path):
    """Links to the released source. A part whose link is removed starts with today's."""
    packed = subprocess.run(["git", "archive", RELEASE, *_SOURCES], cwd=ROOT, capture_output=True)
    if packed.returncode:
        pytest.skip(f"this checkout lacks the commit {RELEASE}")
    with tarfile.open(fileobj=io.BytesIO(packed.stdout)) as archive:
        archive.extractall(tmp_path / "source", filter="data")
    links = {part: tmp_path / f"{part}-source" for part in ("hub", "agent", "client")}
    for link in links.values():
        link.symlink_to(tmp_path / "source")
    return links


def _environment(link):
    return ["env", f"PYTHONPATH={os.pathsep.join(str(link / name) for name in _SOURCES)}"]


def _as_released(words):
    """Leave out the flags that came later. The upgraded parts then run without them too."""
    pairs = zip(["", *words], words, strict=False)
    return [
        word
        for before, word in pairs
        if "--bundle-store" not in (before, word) and word != "--allow-exec"
    ]


def _sandbox_of(links):
    class ReleasedSandbox(Sandbox):
        def _hub_command(self, *args):
            return [*_environment(links["hub"]), *_as_released(super()._hub_command(*args))]

        def _register(self, *args):
            agents = super()._register(*args)
            own = _environment(links["agent"])
            return [(name, [*own, *_as_released(words)]) for name, words in agents]

    return ReleasedSandbox


def _needing_things(name):
    volumes = [{"name": "settings", "secret": {"secretName": "settings"}}]
    groups = (
        group(cluster, on=cluster, each=1, queue="research", pod={"volumes": volumes})
        for cluster in ("west", "east")
    )
    return gang(name, *groups)


def test_no_job_is_restarted_and_released_clients_and_agents_work(released, tmp_path):
    def old_client(*words, given=None):
        words = [*command.HYPERFED, "--config", fed.box.config, *words]
        done = subprocess.run(
            [*_environment(released["client"]), *words],
            input=json.dumps(given),
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    clusters = {"west": [nodes(4)], "east": [nodes(4)]}
    with federation(tmp_path, clusters, sandbox=_sandbox_of(released)) as fed:
        # The released agent doesn't wait for a Queue to open, so the members have their own.
        for member in fed.members.values():
            member.create(manifest("scheduling.volcano.sh/v1beta1", "Queue", "research", spec={}))
            until(lambda m=member: m.get("Queue", "research", "").get("status"))
        secret = manifest("v1", "Secret", "settings", stringData={"key": "value"})
        copies = vcjob("copies", each=1)
        jobs = [
            fed.start(secret, queue("research", 32), _needing_things("split")),
            fed.start(propagation(copies, clusters), copies),
            fed.start(tfjob("tf", None)),
            fed.start(tuned(vcjob("fenced", each=1), on_cluster_loss="Fence")),
            fed.start(gang("torch", group(children=2, each=1), plugins={"pytorch": []})),
        ]
        pods = fed.pods_running()

        released["hub"].unlink()
        fed.restart("hub")
        old_client("apply", "-f", "-", given=_needing_things("later"))
        assert fed.finish(fed.hub.get("hj", "later")).phase == "Completed"
        old_client("wait", "hj/later", "--for=condition=Completed")
        assert "would start" in old_client("plan", "-f", "-", given=hyperjob("planned"))
        assert "Running" in old_client("describe", "hj/split")
        assert "research" in old_client("get", "hj,queues,clusters")
        assert old_client("logs", "hj/split")
        assert old_client("token", "create", "alice", "--role", "viewer", "-A")
        old_client("backup", tmp_path / "hub.backup")
        old_client("delete", "hj/later")
        fed.settle()
        assert fed.pods_running() == pods

        released["agent"].unlink()
        fed.restart("agent/west", "agent/east")
        fed.settle()
        assert fed.pods_running() == pods
        fed.restore(tmp_path / "hub.backup")
        fed.settle()
        assert fed.pods_running() == pods
        assert [fed.finish(job).phase for job in jobs] == ["Completed"] * len(jobs)
        assert not fed.new_tracebacks()
