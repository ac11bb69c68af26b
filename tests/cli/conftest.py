"""Provides fixtures that run the `hyperfed` command in the test's process."""

import io
import sys
from functools import cache
from typing import NamedTuple

import pytest
import typer
import yaml

from hyperfed_cli.main import run

FLEET = """
clusters:
  - name: west
    nodes: [{count: 2, resources: {cpu: "96", memory: 1Ti, nvidia.com/gpu: 8}}]
  - name: east
    nodes: [{count: 1, resources: {cpu: "96", memory: 1Ti, nvidia.com/gpu: 8}}]
"""

# Typer builds the whole tree of commands for each call, which takes longer than most commands.
_get_command = cache(typer.main.get_command)


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def rows(self):
        return [line.split() for line in self.out.splitlines()]


@pytest.fixture
def offline(capsys, monkeypatch, tmp_path):
    """`offline("plan -f a.yaml")` runs a command in this process, in `tmp_path`.

    It asserts the exit status, 0 unless given. `fleet.yaml` has west (2x8) and east (1x8).
    """
    monkeypatch.setattr(typer.main, "get_command", _get_command)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYPERFED_CONFIG", "no-such-config.yaml")
    (tmp_path / "fleet.yaml").write_text(FLEET)

    def command(line, *more, status=0, stdin=""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        with pytest.raises(SystemExit) as caught:
            run([*line.split(), *map(str, more)])
        result = Result(caught.value.code or 0, *capsys.readouterr())
        assert result.status == status, result
        return result

    return command


@pytest.fixture
def cli(offline, hub, monkeypatch):
    """`offline`, with a hub."""
    monkeypatch.setenv("HYPERFED_CONFIG", str(hub.config_path))
    return offline


@pytest.fixture
def write(tmp_path):
    def manifests(name, *objects):
        (tmp_path / name).write_text(yaml.safe_dump_all(objects))
        return tmp_path / name

    return manifests
