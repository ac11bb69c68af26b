"""Picks the few lines of a failed container's log that say why it failed."""

import re
from collections.abc import Sequence

_MOST_LINES = 15
_FRAME_LINES, _LAST_LINES = 8, 2
_GAP = "..."
_TRACEBACK = "Traceback (most recent call last):"
_RANK = re.compile(r"\[rank\d+\]: ")
"""PyTorch puts this before each line of an exception that ends a rank."""
_TORCHRUN_ERROR = "torch.distributed.elastic.multiprocessing.errors.ChildFailedError"
_TORCHRUN_NOTE = re.compile(r"[IW]\d{4} .*torch/distributed/\S+\] ")


def torchrun_report_start(lines: Sequence[str]) -> int:
    """Return where torchrun's own closing traceback begins, or else the number of lines."""
    start = len(lines)
    for position, line in enumerate(lines):
        if line == _TRACEBACK:
            start = position
        elif line.startswith(_TORCHRUN_ERROR):
            return start
    return len(lines)


def excerpt(lines: Sequence[str]) -> list[str]:
    """Return the script's last Python traceback, or else the last lines.

    Of several ranks it takes the first that failed, since that tends to bring the others down.
    """
    own = [line for line in lines[: torchrun_report_start(lines)] if not _TORCHRUN_NOTE.match(line)]
    if rank := next((found[0] for line in own if (found := _RANK.match(line))), ""):
        ranked = [line for line in own if line.startswith(rank)]
        # A script may mark its ordinary output in the same way.
        own, rank = (ranked, rank) if rank + _TRACEBACK in ranked else (own, "")
    starts = [position for position, line in enumerate(own) if line == rank + _TRACEBACK]
    if not starts:
        return list((own or lines)[-_MOST_LINES:])
    header, *rest = own[starts[-1] :]
    end = next((n for n, line in enumerate(rest) if not line.startswith(f"{rank} ")), len(rest))
    frames, after = rest[:end], rest[end:]
    if len(frames) > _FRAME_LINES:
        frames = [_GAP, *frames[1 - _FRAME_LINES :]]
    # The last lines stay, because the script may have gone on after the traceback.
    if len(after) > (room := _MOST_LINES - 1 - len(frames)):
        after = [*after[: room - 1 - _LAST_LINES], _GAP, *after[-_LAST_LINES:]]
    return [header, *frames, *after]
