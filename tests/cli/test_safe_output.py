"""Users' text stays text on a terminal."""

import io
import json
import logging
import sys

import pytest
import yaml

from hyperfed_cli import output
from hyperfed_cli.printers.progress import WaitProgress
from tests.services.objects import config_map, job

CONTROL_CHARACTERS = "\x1b\x07\r\x08\x7f\x9b\u202e\u2066\u200f\u2028"
ODD = f"[red]:smile:[/red] \x1b[2J{CONTROL_CHARACTERS} end"


def is_text(shown):
    return not set(shown) & set(CONTROL_CHARACTERS)


@pytest.mark.parametrize(("form", "parse"), [("yaml", yaml.safe_load), ("json", json.loads)])
def test_json_and_yaml_escape_it_and_read_back_the_same(cli, client, form, parse):
    data = {"odd": ODD, "bidi": "a\u202eb", "lines": "a\n\u2066b\n", "slash": "\\\u202e"}
    client.apply(config_map() | {"data": data})
    shown = cli(f"get cm settings -o {form}").out
    assert is_text(shown)
    assert parse(shown)["data"] == data


def test_describe_keeps_markup_and_lets_no_value_forge_a_line(cli, client):
    noted = job()
    noted["metadata"]["annotations"] = {"note": f"{ODD}\nPhase: Completed"}
    client.apply(noted)
    shown = cli("describe hj llm").out
    assert is_text(shown)
    assert "[red]:smile:[/red]" in shown
    assert "\nPhase: Completed" not in shown


def test_usage_errors_and_faults_are_text(offline):
    assert is_text(offline("get", f"--{ODD}", status=2).err)
    assert is_text(offline("whoami", ODD, status=2).err)
    shown = offline("validate -f", f"{ODD}\nerror: forged", status=1).err
    assert is_text(shown)
    assert "\nerror: forged" not in shown


def test_whatever_prints_during_a_command_is_guarded(capsys):
    with output.guarded_streams():
        print(ODD)
        logging.StreamHandler().emit(logging.makeLogRecord({"msg": ODD}))
    for shown in capsys.readouterr():
        assert is_text(shown)
        assert shown.endswith(" end\n")


def test_live_progress_redraws_itself_but_obeys_no_member(client, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    [item] = client.apply(job())
    with output.guarded_streams(), WaitProgress(ODD) as progress:
        progress.show(item)
    shown = capsys.readouterr().err
    assert "\x1b[?25l" in shown
    assert "[red]:smile:[/red] \ufffd[2J" in shown


def test_wide_characters_keep_columns_straight():
    assert output.table([("訓練", "a"), ("e\u0301", "b")]) == "訓練   a\ne\u0301      b"


def test_a_terminal_without_unicode_gets_escapes(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    output.say("caf\xe9 ok")
    assert sys.stdout.buffer.getvalue() == b"caf\\xe9 ok\n"


def test_jsonpath_changes_a_value_only_for_a_terminal(cli, client, monkeypatch):
    client.apply(config_map(value=ODD))
    command = "get cm settings -o jsonpath={.data.key}"
    assert cli(command).out == ODD
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert is_text(cli(command).out)
