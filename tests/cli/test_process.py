"""Tests what only a real process shows: signals, pipes, a terminal and the cost of starting."""

import os
import pty
import signal
import subprocess
import sys
from dataclasses import replace

import pytest

from hyperfed_services.runtime.processes import free_port
from tests.services.hubs import COMMAND
from tests.services.objects import config_map, job
from tests.support import until


@pytest.fixture
def start(hub):
    processes = []

    def command(line, config=hub.config_path, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        processes.append(subprocess.Popen([*COMMAND, *line.split(), "--config", config], **options))
        return processes[-1]

    yield command
    for process in processes:
        with process:
            process.kill()


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert imported & {"grpc", "pydantic", "kubernetes", "rich", "yaml", "matplotlib"} == set()
    assert "...\n" not in result.stdout.partition("Commands:")[2]


def test_a_watch_shows_changes_until_ctrl_c(start, client, member):
    client.apply(job())
    process = start("get hj -w")
    rows = (line.split() for line in process.stdout)
    assert [next(rows)[1], next(rows)[1]] == ["PHASE", "Pending"]
    member("west")
    assert next(row for row in rows if row[1] == "Running")[4] == "west"
    client.delete("hj/llm")
    assert next(row for row in rows if row[1] != "Running")[:2] == ["llm", "Deleted"]
    process.send_signal(signal.SIGINT)
    assert (process.wait(30), process.stderr.read()) == (130, "")


@pytest.mark.variant
def test_a_watch_takes_columns_and_a_field_selector(start, client):
    client.apply(config_map("a"), config_map("b"))
    columns = "custom-columns=NAME:.metadata.name,KEY:.data.key"
    process = start(f"get cm --watch -o {columns} --field-selector metadata.name=b")
    rows = (line.split() for line in process.stdout)
    assert [next(rows), next(rows)] == [["NAME", "KEY"], ["b", "1"]]
    client.apply(config_map("a", "2"), config_map("b", "3"))
    assert next(rows) == ["b", "3"]


def test_a_closed_pipe_ends_it_quietly(start, client):
    client.apply(config_map(value="line\n" * 100_000))
    process = start("get cm -o yaml -w")
    process.stdout.close()
    assert (process.wait(30), process.stderr.read()) == (1, "")


def test_a_hub_that_is_down(start, hub, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    replace(hub.config, hubs=(address,)).save(tmp_path / "config.yaml")
    process = start("get hj", tmp_path / "config.yaml")
    message = f"error: the hub at {address} is unavailable: nothing listens there\n"
    assert (process.communicate(timeout=30), process.returncode) == (("", message), 1)


def test_wait_draws_its_children_on_a_terminal(start, client, member):
    west = member("west")
    client.apply(job(children=2))
    until(lambda: len(west.running) == 2)
    ours, theirs = pty.openpty()
    process = start("wait hj/llm", stderr=theirs, env=os.environ | {"TERM": "xterm"})
    os.close(theirs)
    screen = b""
    while b"llm-trainer-1" not in screen:
        screen += os.read(ours, 4096)
    west.finish()
    assert process.communicate(timeout=30)[0] == "hyperjob/llm condition met\n"
    os.close(ours)


INTERRUPTED_TWICE = """
import asyncio, os, signal, sys
from hyperfed_cli import interrupts, main

async def work(number=int(sys.argv[1])):
    try:
        os.kill(os.getpid(), number)
        await asyncio.Future()
    finally:
        interrupts._REPEAT_SECONDS = int(sys.argv[2])
        os.kill(os.getpid(), number)
        await asyncio.sleep(0)
        print("cleaned up")

main.run = lambda _: asyncio.run(work())
main.main()
"""


@pytest.mark.parametrize(
    ("number", "patience", "out"),
    [
        (signal.SIGTERM, 60, "cleaned up\n"),
        (signal.SIGINT, 60, "cleaned up\n"),
        (signal.SIGTERM, 0, ""),
    ],
)
def test_a_second_signal_lets_it_clean_up_and_a_late_one_ends_it_quietly(number, patience, out):
    command = [sys.executable, "-c", INTERRUPTED_TWICE, str(number.value), str(patience)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=30, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (130, out, "")
