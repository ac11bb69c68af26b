"""Recognises a torchrun command, and the flags in it that would break its process group."""

import re
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

_PYTHON = re.compile(r"python[0-9.]*")
_PYTHON_OPTIONS_WITH_VALUE = ("-W", "-X")
_MODULES = ("torch.distributed.run", "torch.distributed.launch")
_MENTION = re.compile(r"\btorchrun\b|\btorch\.distributed\.(run|launch)\b")
_WITHOUT_VALUE = (
    "-m",
    "--module",
    "--no-python",
    "--run-path",
    "--standalone",
    "--use-env",
    "--virtual-local-rank",
)
_SET_BY_THE_HUB = (
    "--standalone",
    "--nnodes",
    "--node-rank",
    "--master-addr",
    "--master-port",
    "--local-addr",
    "--rdzv-backend",
    "--rdzv-endpoint",
    "--rdzv-id",
    "--rdzv-conf",
)


def torchrun_arguments(command: Sequence[str]) -> Sequence[str] | None:
    """Return the words after torchrun's name, or None if the command starts something else."""
    program = PurePosixPath(command[0]).name
    if program == "torchrun":
        return command[1:]
    words = iter(command[1:] if _PYTHON.fullmatch(program) else ())
    for word in words:
        if word.startswith("-m"):
            return list(words) if (word[2:] or next(words, "")) in _MODULES else None
        if word in _PYTHON_OPTIONS_WITH_VALUE:
            next(words, "")
        elif word == "-c" or not word.startswith("-"):
            break
    return None


def mentions_torchrun(command: Sequence[str]) -> bool:
    return any(map(_MENTION.search, command))


def clashing_flags(arguments: Sequence[str]) -> Iterator[str]:
    """Yield the flags that override the plugin's variables. The script's own flags don't count."""
    words = iter(arguments)
    for word in words:
        flag, equals, _ = word.partition("=")
        if flag == "--" or not flag.startswith("-"):
            return
        if _abbreviates(flag, _SET_BY_THE_HUB):
            yield flag
        has_value = equals or (len(flag) > 2 and not flag.startswith("--"))
        if not (has_value or _abbreviates(flag, _WITHOUT_VALUE)):
            next(words, "")


def _abbreviates(flag: str, known: Sequence[str]) -> bool:
    """torchrun takes any unique start of a flag, and underscores for its hyphens."""
    return any(each.startswith(flag.replace("_", "-")) for each in known)
