"""`hyperfed demo` cleans up however it ends."""

import os
import signal
import subprocess

import pytest

from tests.e2e.command import HYPERFED, processes_in
from tests.support import until


@pytest.fixture
def demo(tmp_path):
    """It leads a process group, as in a terminal, and has `tmp_path` for temporary files."""
    with subprocess.Popen(
        [*HYPERFED, "demo"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(tmp_path), "PYTHONUNBUFFERED": "1"},
        start_new_session=True,
    ) as process:
        yield process
        process.kill()


def leftovers(folder):
    return [*processes_in(folder), *folder.iterdir()]


def interrupt(demo):
    os.killpg(demo.pid, signal.SIGINT)
    output, _ = demo.communicate(timeout=60)
    assert demo.returncode == 130, output
    assert "Traceback" not in output


@pytest.mark.variant
def test_it_runs_256_gpus_over_two_clusters(demo, tmp_path):
    output, _ = demo.communicate(timeout=250)
    assert demo.returncode == 0, output
    rows = [line.split() for line in output.splitlines() if "128 succeeded of 128" in line]
    assert sorted((row[1], row[3]) for row in rows) == [
        ("east", "Completed"),
        ("west", "Completed"),
    ]
    assert leftovers(tmp_path) == []


def test_ctrl_c_during_start_up(demo, tmp_path):
    until(lambda: any("kube-apiserver" in command for command in processes_in(tmp_path)), 200)
    interrupt(demo)
    assert leftovers(tmp_path) == []


@pytest.mark.long
def test_ctrl_c_during_the_run(demo, tmp_path):
    assert any("hyperjob/pretrain" in line for line in demo.stdout)
    assert processes_in(tmp_path)
    interrupt(demo)
    assert leftovers(tmp_path) == []
