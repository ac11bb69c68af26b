"""Shows the progress of a wait on standard error: live on a terminal, or else line by line."""

import time
from typing import Self

from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from hyperfed import summaries
from hyperfed.resources import Resource
from hyperfed_cli.output import complain, live_console, one_line

_QUIET_SECONDS = 5
_CHILDREN_SHOWN = 12


class WaitProgress:
    def __init__(self, name: str) -> None:
        self._name = name
        console = live_console()
        self._live = Live(console=console, auto_refresh=False) if console.is_terminal else None
        self._said: tuple[object, str, float] = (None, "", 0.0)

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def show(self, item: Resource) -> None:
        status = item.status
        line, headline = f"{self._name}: {status.phase}", summaries.headline(status)
        if status.children:
            line += f", {summaries.pod_summary(status)} pods"
        if any(child.cluster for child in status.children):
            line += f" on {summaries.cluster_summary(status)}"
        if status.steps:
            now = summaries.listed(summaries.under_way(status))
            line += f", {summaries.step_count(status)} steps" + (f", now {now}" if now else "")
        line += f"; {headline}" if headline else ""
        if self._live:
            self._live.update(Group(Text(one_line(line)), _bars(item)), refresh=True)
            return
        printed, said, when = self._said
        # An array's counts change too often to print each time.
        gist = status.phase, "" if status.array else headline
        if gist != printed or (line != said and time.monotonic() > when + _QUIET_SECONDS):
            complain(one_line(line))
            self._said = gist, line, time.monotonic()


def _bars(item: Resource) -> Table:
    grid = Table.grid(padding=(0, 2), pad_edge=True)
    if array := item.status.array:
        grid.add_row(ProgressBar(array.total, array.succeeded + array.failed, width=48))
    for child in item.status.children[:_CHILDREN_SHOWN]:
        up = child.running + child.succeeded
        grid.add_row(
            Text(one_line(child.name)),
            Text(one_line(child.cluster or "-")),
            ProgressBar(max(child.replicas, 1), up, width=24),
            Text(f"{child.running} running, {child.succeeded} done"),
            Text(one_line(child.phase)),
        )
    if (more := len(item.status.children) - _CHILDREN_SHOWN) > 0:
        grid.add_row(Text(f"and {more} more"))
    return grid
