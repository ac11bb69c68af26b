"""Makes up the name of a job that was given none."""

import os
import re
import secrets
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path, PurePath

_LETTERS = "bcdfghjklmnpqrstvwxz2456789"
_LONGEST_STEM = 18
"""It leaves room for what an array's task and its pods add to the name."""
_SCRIPTS = (".py", ".sh")


def generated_name(command: Sequence[str], folder: str | os.PathLike[str] | None = None) -> str:
    """Return the name of the script or module, the folder or the program, with a random end."""
    scripts = [
        PurePath(word).stem if word.endswith(_SCRIPTS) else word.rpartition(".")[2]
        for before, word in pairwise(["", *command])
        if word.endswith(_SCRIPTS) or (before == "-m" and not word.startswith("torch."))
    ]
    folders = [] if folder is None else [Path(folder).resolve().name]
    programs = [PurePath(word).name for word in command[:1]]
    stem = next(filter(None, map(_stem, [*scripts, *folders, *programs])), "run")
    return f"{stem}-{''.join(secrets.choice(_LETTERS) for _ in range(5))}"


def _stem(text: str) -> str:
    words = re.sub("[^a-z0-9]+", "-", text.lower()).lstrip("-0123456789")
    return words[:_LONGEST_STEM].rstrip("-")
