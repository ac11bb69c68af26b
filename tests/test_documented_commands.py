"""Every `hyperfed` command that the pages show names a command and options that exist."""

import re
import shlex

import pytest
import typer
from typer.core import TyperGroup

from hyperfed_cli.kubectl_words import respelled
from hyperfed_cli.main import app
from tests.e2e.command import call
from tests.support import ROOT
from tests.test_docs import PAGES, tokens

SWITCHING = ROOT / "docs" / "how-to" / "switch-from-other-tools.md"
# A command begins a line or follows a pipe, and ends at the shell's next operator.
COMMAND = re.compile(r"""(?:^|^\$ |\| )hyperfed ((?:'[^']*'|"[^"]*"|[^|<>#&;\n])+)""", re.MULTILINE)
GROUP = typer.main.get_command(app)


def commands(page):
    """Those in blocks. Elsewhere a page may name just a command, but this one has whole ones."""
    for token in tokens(page):
        if token.info in ("sh", "console") or (page == SWITCHING and token.type == "code_inline"):
            yield from map(shlex.split, COMMAND.findall(token.content.replace("\\\n", "")))


def parse(words):
    command, context = GROUP, None
    words = list(respelled(GROUP, GROUP.context_class(GROUP), words))
    while isinstance(command, TyperGroup):
        context = command.context_class(command, parent=context)
        _, words, _ = command.make_parser(context).parse_args(list(words))
        _, command, words = command.resolve_command(context, words)
    command.make_context("hyperfed", words, parent=context)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_command_parses(page):
    for words in commands(page):
        if "..." not in words:
            parse(words)


@pytest.mark.parametrize("words", ["gett hj", "cluster cordon", "logs a --folow", "run --gpus 1"])
def test_a_wrong_command_is_noticed(words):
    with pytest.raises(Exception, match=r"No such|Missing"):
        parse(words.split())


def test_run_takes_the_values_that_the_comparison_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = re.findall(r"^\|.*\| (.*) \|$", SWITCHING.read_text(), re.MULTILINE)
    flags = [flag.split() for row in rows for flag in re.findall(r"`(--[\w-]+ [^`]+)`", row)]
    lines = [words[1:] for words in commands(SWITCHING) if words[0] == "run"]
    assert flags
    assert lines
    for words in (*lines, *(["--gpus=1", *flag, "true"] for flag in flags)):
        assert "kind: HyperJob" in call("run", "--dry-run", *words).stdout
