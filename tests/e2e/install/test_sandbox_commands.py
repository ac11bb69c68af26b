"""A sandbox outlives the command that started it, and later commands control it."""

import json

import pytest

from hyperfed_sandbox import Sandbox
from tests.e2e.builders import hyperjob, nodes
from tests.e2e.command import processes_in, run


@pytest.fixture
def box(tmp_path):
    box = Sandbox(tmp_path / "sandbox")
    yield box
    box.down()


@pytest.mark.long
def test_up_kill_start_and_down(box, tmp_path):
    fleet = tmp_path / "fleet.yaml"
    fleet.write_text(json.dumps({"clusters": [{"name": "solo", "nodes": [nodes(2)]}]}))
    here, config = ("--dir", box.folder), ("--config", box.config)
    assert "Ready" in run("sandbox", "up", "--fleet", fleet, *here).stdout
    assert box.kubeconfig("solo").exists()
    assert "already running" in run("sandbox", "up", *here, status=1).stderr
    assert "agent/solo" in run("sandbox", "kill", "agent/other", *here, status=1).stderr

    parts = ("etcd", "hub", "member/solo", "agent/solo")
    for part in parts:
        run("sandbox", "kill", part, *here)
        assert box.pid(part) is None
    for part in parts:
        run("sandbox", "start", part, *here)
        assert box.pid(part)
    run(*config, "apply", "-f", "-", stdin=json.dumps(hyperjob("after", seconds=0)))
    run(*config, "wait", "hj/after", "--for=condition=Completed", "--timeout=90s")

    assert "stopped" in run("sandbox", "down", *here).stdout
    assert processes_in(box.folder) == []
    assert "no sandbox is running" in run("sandbox", "down", *here).stdout
