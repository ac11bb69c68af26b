"""Formats the lines that pods print."""

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hyperfed.logs import LogLine

STYLE = re.compile(r"\x1b\[[0-9;]*[mK]")


def label(line: "LogLine", *, with_container: bool) -> str:
    source = line.source
    container = f"/{source.container}" * with_container
    attempt = f" attempt {source.attempt}" * (source.attempt > 1 or line.kept)
    index = "" if source.index is None else f"{source.index} "
    return f"[{index}{source.cluster}/{source.pod}{container}{attempt}] "


def shown(text: str) -> str:
    """Strip colours, and keep only the last state of a progress bar that redraws itself."""
    return STYLE.sub("", text).rstrip("\r").rpartition("\r")[2]
