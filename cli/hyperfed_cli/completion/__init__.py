"""Implements shell completion. Each script passes the command line to `hyperfed __complete`.

The scripts never evaluate the reply. Typer's own would `eval` names from the hub in zsh, and
complete no files in fish.
"""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from hyperfed_cli.output import say

app = typer.Typer()


class Shell(StrEnum):
    BASH = "bash"
    ZSH = "zsh"
    FISH = "fish"


@app.command()
def completion(shell: Annotated[Shell, typer.Argument(help="The shell to print it for.")]) -> None:
    """Print the script that makes Tab complete commands and names.

    \b
    bash: eval "$(hyperfed completion bash)"
    zsh:  source <(hyperfed completion zsh)
    fish: hyperfed completion fish | source
    """
    say(Path(__file__).with_name(f"hyperfed.{shell}").read_text("utf-8").rstrip())


@app.command("__complete", hidden=True)
def complete(context: typer.Context, line: str) -> None:
    """Print what may end the line: a word, a tab and its help on each line, or `:files`."""
    from hyperfed_cli.completion.candidates import candidates
    from hyperfed_cli.completion.position import position

    if found := candidates(position(context, line)):
        say("\n".join(f"{word}\t{text}".rstrip() for word, text in found.items()))
