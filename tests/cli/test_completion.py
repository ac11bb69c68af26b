import os
import shutil
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from hyperfed_cli.completion import lookups
from tests.services.objects import job


def offered(command, line):
    result = command("__complete --", f"hyperfed {line}")
    assert not result.err
    return [row[0] for row in result.rows]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("desc", ["describe"]),
        ("_", []),
        ("nonsense ", []),
        ("-n lab cluster unc", ["uncordon"]),
        ("get --sel", ["--selector"]),
        ("get -o json", ["json", "jsonpath-as-json=", "jsonpath-file=", "jsonpath="]),
        ("apply -o ", ["json", "name", "yaml"]),
        ("get --output=y", ["--output=yaml"]),
        ("completion ", ["bash", "fish", "zsh"]),
        ("get -A -l 'a in (b)' hyp", ["hyperjob"]),
        ("get 'hyp", ["hyperjob"]),
        ("get hj", ["hj"]),
        ("get gp", ["gpus"]),
        ("get nod", ["nodes"]),
        ("get hj,que", ["hj,queue"]),
        ("get hj/a vc", ["vcjob/"]),
        ("retry jobf", ["jobflow"]),
        ("retry sec", []),
        ("suspend sec", []),
        ("wait --for=condition=R", ["--for=condition=Running"]),
        ("apply -f ", [":files"]),
        ("plan --fleet ", [":files"]),
        ("--config=", [":files"]),
        ("get hj ", []),
        ("get hj -n ", ["default"]),
    ],
)
def test_without_a_hub(offline, line, words):
    assert offered(offline, line) == words


def test_names_come_from_the_hub(cli, client, member, hub, monkeypatch):
    monkeypatch.setattr(lookups, "_PATIENCE_SECONDS", 30)
    member("west")
    client.apply(job("llm"), job("eval"))
    client.apply(job("other"), namespace="lab")
    assert offered(cli, "describe hj ") == ["eval", "llm"]
    assert offered(cli, "delete hj llm ") == ["eval"]
    assert offered(cli, "logs hj/l") == ["hj/llm"]
    assert offered(cli, "exec -it ") == offered(cli, "port-forward ") == ["eval", "llm"]
    assert offered(cli, "logs hj llm --child ") == ["llm-trainer-0"]
    for line in ("-n lab get hj ", "get hj -nlab ", "get --namespace=lab hj "):
        assert offered(cli, line) == ["other"]
    assert offered(cli, "get hj -n ") == ["default", "lab"]
    assert offered(cli, "cluster drain ") == ["west"]
    assert offered(cli, "cluster drain west ") == []
    assert offered(cli, "get nonsense ") == []
    monkeypatch.delenv("HYPERFED_CONFIG")
    assert offered(cli, f"--config {hub.config_path} get hj l") == ["llm"]


def test_a_hub_that_refuses_or_never_answers_causes_no_message(cli, hub, tmp_path, monkeypatch):
    replace(hub.config, token="wrong").save(tmp_path / "refused.yaml")
    assert offered(cli, "get --config refused.yaml hj ") == []
    monkeypatch.setattr(lookups, "_PATIENCE_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        address = f"127.0.0.1:{mute.getsockname()[1]}"
        replace(hub.config, hubs=(address,)).save(tmp_path / "mute.yaml")
        assert offered(cli, "get --config mute.yaml hj ") == []


# Each types a line and Tab into an interactive shell, and prints the line that results.
TYPIST = r"""
zmodload zsh/zpty
zpty shell "$1"
zpty -w shell "$2; source ./script; echo RE''ADY"
zpty -r shell seen '*READY*'
zpty -wn shell "$3"$'\t\C-aecho GOT \C-e EN""D\r'
zpty -r shell seen '*END*'
zpty -d shell
print -r -- $seen
"""
SHELLS = {
    "bash": ("bash --norc -i", "set -o emacs"),
    "zsh": ("zsh -f -i", "bindkey -e; autoload compinit; compinit -u -D"),
}


@pytest.mark.long
@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
@pytest.mark.parametrize(
    ("typed", "result"),
    [("desc", "describe"), ("get --output=y", "--output=yaml"), ("apply -f fle", "fleet.yaml")],
)
def test_in_a_real_shell(offline, shell, typed, result):
    if not shutil.which(needed := "fish" if shell == "fish" else "zsh"):
        pytest.skip(f"{needed} is not installed")
    Path("script").write_text(offline(f"completion {shell}").out)
    if shell == "fish":
        command = ["fish", "--no-config", "-c", f"source ./script; complete -C 'hyperfed {typed}'"]
    else:
        command = ["zsh", "-fc", TYPIST, "typist", *SHELLS[shell], f"hyperfed {typed}"]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "TERM": "xterm", "HOME": str(Path.cwd())}
    shown = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120).stdout
    assert result in shown.split(), shown
