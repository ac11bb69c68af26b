"""Shows an upload on standard error: as a bar on a terminal, or else line by line."""

import sys
import time
from typing import TYPE_CHECKING, Self

from hyperfed.bundles.limits import size_text
from hyperfed_cli.output import complain, live_console

if TYPE_CHECKING:
    from rich.progress import Progress

_LINE_SECONDS = 2


class UploadProgress:
    def __init__(self, files: int) -> None:
        self.under_way = False
        self._files = f"{files:,} file{'s' * (files != 1)}"
        self._bar: Progress | None = None
        self._said_at: float | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def show(self, done: int, total: int) -> None:
        self.under_way = done < total
        if sys.stderr.isatty():
            bar = self._bar = self._bar or _started_bar(f"Uploading {self._files}")
            bar.update(bar.task_ids[0], completed=done, total=total)
        elif not self.under_way:
            complain(f"Uploaded {self._files} ({size_text(total)})")
        elif self._said_at is None or time.monotonic() > self._said_at + _LINE_SECONDS:
            complain(f"Uploading {self._files}: {size_text(done)} of {size_text(total)}")
            self._said_at = time.monotonic()


def _started_bar(title: str) -> "Progress":
    from rich import progress

    bar = progress.Progress(
        progress.TextColumn(title),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=live_console(),
    )
    bar.add_task(title)
    bar.start()
    return bar
