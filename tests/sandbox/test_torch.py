"""Tests real torchrun over two clusters. `make test-torch` provides torch."""

import os
from contextlib import suppress

import psutil
import pytest
import yaml

from hyperfed import Client
from hyperfed.fleet import Fleet
from hyperfed_sandbox import Sandbox
from tests.e2e.builders import GPU, nodes
from tests.e2e.member import Member, names
from tests.support import ROOT, until

TORCH = os.environ.get("HYPERFED_TORCH")
pytestmark = [
    pytest.mark.long,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not TORCH, reason="needs torch; run `make test-torch`"),
]
STEPS, PATIENCE = 30, 400
FLEET = {
    "clusters": [
        {"name": "west", "network": "fabric", "nodes": [nodes(2)]},
        {"name": "east", "network": "fabric", "nodes": [nodes(1)]},
    ]
}


def manifests(checkpoints):
    """The example's script, in a job that the hub has to split into two pods and one."""
    settings, job = yaml.safe_load_all((ROOT / "examples" / "all-reduce.yaml").read_text())
    settings["data"] |= {
        "CHECKPOINTS": str(checkpoints),
        "STEPS": str(STEPS),
        "PATH": f"{TORCH}/bin:{os.defpath}",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    template = job["spec"]["replicatedJobs"][0]["templateSpec"]
    [task] = template["tasks"]
    task["replicas"] = 3
    task["template"]["spec"]["containers"][0]["resources"] = {"limits": {GPU: 8}}
    job["spec"] = {
        "plugins": {"pytorch": ["--nproc-per-node=1"]},
        "replicatedJobs": [
            {"name": "g", "splitPolicy": {"mode": "auto"}, "templateSpec": template}
        ],
    }
    return settings, job


def rank_in(box, cluster):
    for process in psutil.Process(box.pid("standin")).children(recursive=True):
        with suppress(psutil.Error):
            env = process.environ()
            if "LOCAL_RANK" in env and env["HYPERFED_CLUSTER"] == cluster:
                return process
    return None


def test_a_split_job_reduces_and_resumes_after_a_rank_is_killed(tmp_path):
    checkpoint = tmp_path / "state.pt"
    with Sandbox(tmp_path / "sandbox") as box:
        box.up(Fleet.model_validate(FLEET), run_commands=True)
        with Client(box.config) as hub:
            job = hub.apply(*manifests(tmp_path))[-1]
            until(lambda: checkpoint.exists() or hub.get(job).status.gang.restarts, PATIENCE)
            assert not hub.get(job).status.gang.restarts
            rank_in(box, "east").kill()
            status = hub.wait(job, timeout=PATIENCE).status
        printed = []
        for cluster in ("west", "east"):
            member = Member(cluster, box.kubeconfig(cluster), tmp_path)
            for pod in names(member.list("Pod")):
                printed += member.kubectl("logs", pod).splitlines()
            member.close()

    assert (status.phase, status.gang.restarts) == ("Completed", 1), printed
    children = [(child.cluster, child.replicas, child.attempt) for child in status.children]
    assert children == [("west", 2, 2), ("east", 1, 2)]
    starts = [line for line in printed if "starts after step" in line]
    assert sorted(line.partition(" in ")[0] for line in starts) == [
        f"rank {rank} of 3, attempt 2" for rank in range(3)
    ]
    [done] = {int(line.split()[-1]) for line in starts}
    assert 0 < done < STEPS
    steps = [line for line in printed if line.startswith("step ")]
    assert steps == [f"step {step}: sum 6" for step in range(done + 1, STEPS + 1)]
    ends = sorted(line for line in printed if " ends with " in line)
    assert ends == [f"rank {rank} ends with {6 * STEPS}" for rank in range(3)]
