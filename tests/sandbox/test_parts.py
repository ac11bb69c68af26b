"""Tests keeping track of processes through a folder, with programs that only sleep."""

import json
import sys

import pytest

from hyperfed.errors import ConflictError, HyperfedError, InvalidError, NotFoundError
from hyperfed_sandbox import Sandbox, folders
from hyperfed_sandbox.parts import Parts

SLEEP = ["sleep", "300"]


@pytest.fixture
def parts(tmp_path):
    with folders.starting(tmp_path) as parts:
        pass
    yield parts
    parts.kill(*parts.names())


def test_another_caller_can_kill_a_part_and_start_it_again(parts, tmp_path):
    parts.launch("x/1", SLEEP, None, detach=False)
    first, other = parts.pid("x/1"), Sandbox(tmp_path)
    other.start("x/1")
    assert other.pid("x/1") == first
    other.kill("x/1")
    other.kill("x/1")
    assert parts.running() == []
    other.start("x/1")
    assert parts.pid("x/1") not in (None, first)


def test_a_process_that_only_has_the_recorded_pid_is_left_alone(parts, tmp_path):
    parts.launch("x", SLEEP, None, detach=False)
    path = tmp_path / "parts" / "x.json"
    record = json.loads(path.read_text())
    path.with_stem("old").write_text(json.dumps(record | {"name": "old", "born": 0}))
    assert parts.pid("old") is None
    parts.kill("old")
    assert parts.running() == ["x"]


def test_parts_see_no_proxy(parts, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "http://127.0.0.1:1")
    script = "import os; print('proxy:', os.environ.get('HTTPS_PROXY'))"
    parts.launch("x", [sys.executable, "-c", script], None, detach=False)
    with pytest.raises(HyperfedError, match=r"(?s)x stopped.*proxy: None"):
        parts.wait_until(lambda: False, "x", ())


def test_an_interrupted_start_ends_what_it_started(tmp_path):
    def interrupted():
        with folders.starting(tmp_path) as parts:
            parts.launch("x", SLEEP, None, detach=False)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert (Parts(tmp_path).names(), Parts(tmp_path).running()) == (["x"], [])


def test_a_new_start_clears_the_old_sandbox_but_not_the_users_files(parts, tmp_path):
    parts.launch("x", SLEEP, None, detach=False)
    Sandbox(tmp_path).down()
    (tmp_path / "notes").write_text("mine")
    with folders.starting(tmp_path) as fresh:
        assert fresh.names() == []
        with pytest.raises(ConflictError, match="already starting"), folders.starting(tmp_path):
            pass
    assert (tmp_path / "notes").read_text() == "mine"


def test_a_folder_with_foreign_content_is_not_touched(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(InvalidError, match=r"holds config\.yaml"), folders.starting(tmp_path):
        pass
    Sandbox(tmp_path).down()
    with pytest.raises(NotFoundError, match="there is no sandbox"):
        Sandbox(tmp_path).kill("hub")
    assert [entry.name for entry in tmp_path.iterdir()] == ["config.yaml"]
