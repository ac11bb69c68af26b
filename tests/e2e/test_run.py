"""Tests `hyperfed run` with pods that really run, in two clusters of one GPU each."""

import signal
import subprocess
from contextlib import contextmanager

import pytest

from hyperfed.fleet import Fleet
from hyperfed_sandbox import Sandbox
from tests.e2e.command import HYPERFED, call
from tests.e2e.member import Member, names
from tests.sdk.bundles.folders import fill
from tests.support import until

pytestmark = pytest.mark.long
NODE = {"count": 1, "resources": {"cpu": "8", "memory": "64Gi", "nvidia.com/gpu": 1}}
FLEET = {"clusters": [{"name": n, "network": "fabric", "nodes": [NODE]} for n in ("west", "east")]}


@pytest.fixture(scope="module")
def sandbox(tmp_path_factory):
    with Sandbox(tmp_path_factory.mktemp("run") / "sandbox") as box:
        box.up(Fleet.model_validate(FLEET), run_commands=True)
        yield box


@pytest.fixture
def box(sandbox, monkeypatch):
    monkeypatch.setenv("HYPERFED_CONFIG", str(sandbox.folder / "config.yaml"))
    yield sandbox
    call("delete", "hj", "--all")


@contextmanager
def started(*words):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*HYPERFED, "run", *map(str, words)], **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_script_runs_in_its_folder_with_its_arguments_and_gives_its_exit_code(box, tmp_path):
    script = b'printf "[%s]\\n" "$A" "$B" "$@"; ls -A; exit 3'
    code = fill(tmp_path, {"job.sh": script, ".env": b"A=1"})
    arguments = ["a b", "it's", "$(A)", "$$", "$A", ""]
    flags = "--workdir", code, "--env", "A=$(HOSTNAME)", "--setup", "export B=$(echo 2)"
    done = call("run", *flags, "sh", "job.sh", *arguments, status=3)
    expected = [f"[{word}]" for word in ("$(HOSTNAME)", "2", *arguments)]
    assert done.stdout.splitlines() == [*expected, "job.sh"]
    assert "the command exited with code 3" in done.stderr.splitlines()[-1]


def test_one_failing_pod_fails_a_split_job_once(box):
    script = "[ $HYPERFED_CLUSTER = east ] && exec sleep 600; echo $HYPERFED_ATTEMPT; exit 7"
    done = call("run", "--name=a", "--gpus=2", "--distributed", "sh", "-c", script, status=7)
    [line] = done.stdout.splitlines()
    assert line.startswith("[west/a-main-")
    assert line.endswith("] 1")


def test_a_failure_after_an_eviction_restarts_the_job(box, tmp_path):
    """The pod in east fails when its peer is told to stop, as a rank does."""
    script = f"""
        [ $HYPERFED_ATTEMPT = 2 ] && exec echo resumed
        trap 'touch {tmp_path}/gone; exit 1' TERM
        echo started
        until [ $HYPERFED_CLUSTER = east -a -e {tmp_path}/gone ]; do sleep 0.1; done
        exit 1
    """
    with started("--name=b", "--gpus=2", "--distributed", "sh", "-c", script) as process:
        assert all(process.stdout.readline().endswith("started\n") for _ in range(2))
        west = Member("west", box.kubeconfig("west"), tmp_path)
        west.delete("Pod", *names(west.list("Pod")))
        west.close()
        out, err = process.communicate()
    assert (process.returncode, out.count("resumed")) == (0, 2), err
    assert "west has evicted or deleted a pod" in err


def test_it_follows_across_a_restart_of_the_hub(box, tmp_path):
    script = f"echo 1; until [ -e {tmp_path}/go ]; do sleep 0.1; done; echo 2"
    with started("sh", "-c", script) as process:
        assert process.stdout.readline() == "1\n"
        box.kill("hub")
        (tmp_path / "go").touch()
        box.start("hub")
        assert (process.communicate()[0], process.returncode) == ("2\n", 0)


@pytest.mark.parametrize("how", ["interrupt", "closed pipe"])
def test_the_job_outlasts_the_command(box, how):
    with started("--name=c", "sh", "-c", "while echo y; do sleep 0.1; done") as process:
        assert process.stdout.readline() == "y\n"
        if how == "interrupt":
            process.send_signal(signal.SIGINT)
            assert process.communicate()[1].endswith("hyperfed delete hj/c\n")
            assert process.returncode == 130
        else:
            process.stdout.close()
            assert process.stderr.read().splitlines()[-1].startswith(("Running", "Starting"))
    until(lambda: "Running" in call("get", "hj/c").stdout)


def test_at_its_time_limit_a_job_gets_sigterm(box):
    script = "trap 'echo saved; exit 0' TERM; sleep 600 & wait"
    done = call("run", "--time-limit=2s", "sh", "-c", script, status=1)
    assert done.stdout == "saved\n"
    assert "TimeLimitExceeded" in done.stderr.splitlines()[-1]


def test_an_array_ends_with_its_failed_indexes(box):
    script = "exit $((HYPERFED_ARRAY_INDEX % 2 * 5))"
    done = call("run", "--name=d", "--array=0-3", "sh", "-c", script, status=5)
    assert "2 of 4 tasks failed: 1,3; `hyperfed retry hj/d`" in done.stderr.splitlines()[-1]
