"""Tests real torchrun over two clusters. `make test-torch` provides torch."""

import os
import re
from contextlib import suppress

import psutil
import pytest
import yaml

from hyperfed import Client
from hyperfed.fleet import Fleet
from hyperfed_sandbox import Sandbox
from tests.e2e.builders import GPU, nodes
from tests.e2e.command import call
from tests.e2e.install.pages import Step, shell, steps
from tests.e2e.member import Member, names
from tests.e2e.test_run import FLEET as ONE_GPU_EACH
from tests.e2e.test_run import started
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
TRAIN = """
import os, sys, time
import torch, torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
checkpoint, steps, fails_at = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
first = 0
if os.path.exists(checkpoint):
    first, state = torch.load(checkpoint)
    model.load_state_dict(state)
for step in range(first, steps):
    if step == fails_at and dist.get_rank() == 1:
        raise ValueError("a bug")
    x = torch.randn(64, 4)
    loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
    for weight, slope in zip(model.parameters(), torch.autograd.grad(loss, model.parameters())):
        dist.all_reduce(slope)
        weight.data -= 0.05 * slope / dist.get_world_size()
    if dist.get_rank() == 0:
        torch.save((step + 1, model.state_dict()), checkpoint + ".new")
        os.replace(checkpoint + ".new", checkpoint)
        print(os.environ["HYPERFED_ATTEMPT"], dist.get_world_size(), step, loss.item())
    if step > 2 and os.environ["HYPERFED_ATTEMPT"] == os.environ.get("SLOW_ATTEMPT"):
        time.sleep(1)
dist.destroy_process_group()
"""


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
    sums = [line for line in printed if line.startswith("step ")]
    assert sums == [f"step {step}: sum 6" for step in range(done + 1, STEPS + 1)]
    ends = sorted(line for line in printed if " ends with " in line)
    assert ends == [f"rank {rank} ends with {6 * STEPS}" for rank in range(3)]


def test_run_trains_resumes_after_an_eviction_and_fails_once_for_a_bug(tmp_path, monkeypatch):
    (code := tmp_path / "code").mkdir()
    (code / "train.py").write_text(TRAIN)
    monkeypatch.chdir(code)
    monkeypatch.setenv("PATH", f"{TORCH}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("HYPERFED_CONFIG", str(tmp_path / "sandbox" / "config.yaml"))
    train = "--workdir", ".", "--", "torchrun", "train.py"
    with Sandbox(tmp_path / "sandbox") as box:
        box.up(Fleet.model_validate(ONE_GPU_EACH), run_commands=True)
        alone = call("run", *train, tmp_path / "a.pt", 3, -1)
        assert alone.stdout.splitlines()[-1].startswith("1 1 2 ")

        split = "--gpus=2", "--env=GLOO_SOCKET_IFNAME=lo"
        flags = *split, "--name=resumes", "--env=SLOW_ATTEMPT=1"
        with started(*flags, *train, tmp_path / "b.pt", 100, -1) as process:
            first = next(line for line in process.stdout if "] 1 2 0 " in line)
            west = Member("west", box.kubeconfig("west"), tmp_path)
            west.delete("Pod", *names(west.pods("resumes-main-0") + west.pods("resumes-main-1")))
            west.close()
            out, err = process.communicate()
        assert process.returncode == 0, out + err
        again = [line.split()[-2:] for line in out.splitlines() if "] 2 2 " in line]
        assert int(again[0][0]) > 0
        assert float(again[-1][1]) < float(first.split()[-1]) / 100

        failed = call("run", *split, *train, tmp_path / "c.pt", 100, 2, status=1)
        assert "ValueError: a bug" in failed.stdout
        assert "attempt" not in failed.stderr
        assert "the command exited with code 1" in failed.stderr.splitlines()[-1]


def test_the_tutorial_trains_over_two_clusters_and_resumes(tmp_path):
    page = [
        Step(step.command.replace("$PWD/.venv/torch", TORCH), step.shown)
        for step in steps("docs/tutorials/training.md")
        if "pip install torch" not in step.command
    ]
    with shell(tmp_path, r"(?:rank|main-|step|loss) ?[\d.]+") as reader:
        resumed = reader.follow(page)["hyperfed logs -f sine"]

    starts = dict(re.findall(r"attempt 2\] rank . of 2 in (\w+) starts after step (\d+)", resumed))
    assert starts.keys() == {"west", "east"}
    [done] = set(map(int, starts.values()))
    assert 0 < done < 400
    losses = re.findall(r"attempt 2\] step (\d+) loss (.*)", resumed)
    assert [int(step) for step, _ in losses] == list(range(done + 20, 401, 20))
    assert float(losses[-1][1]) < 0.01
