"""A sandbox outlives the command that started it, and later commands control it."""

import json

import pytest

from hyperfed_sandbox import Sandbox, default_folder
from tests.e2e.builders import hyperjob, nodes
from tests.e2e.command import call, processes_in, run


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


@pytest.mark.parametrize("has_own_config", [False, True])
def test_up_warns_if_commands_would_go_to_another_hub(hub, tmp_path, monkeypatch, has_own_config):
    def up(box, *_, **__):
        box.folder.mkdir(parents=True)
        box.config.write_text(hub.config_path.read_text())

    monkeypatch.setattr(Sandbox, "up", up)
    monkeypatch.delenv("HYPERFED_CONFIG", raising=False)
    for name in ("XDG_STATE_HOME", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    if has_own_config:
        (tmp_path / "hyperfed").mkdir()
        (tmp_path / "hyperfed" / "config.yaml").write_text("hubs: []")
    said = call("sandbox", "up").stderr
    assert (f"export HYPERFED_CONFIG={default_folder()}/config.yaml" in said) == has_own_config
    assert ("warning" in said) == has_own_config
