"""Helps tests of every package to wait for conditions and to find upstream's files."""

import asyncio
import inspect
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
REFERENCE = ROOT.parent / "shared"
"""Other projects' manifests, CRDs and traces. They are not ours to ship, so they may be absent."""

MISSPELT = REFERENCE / "manifests/vcjob/volcano--task-priority-elastic-job.yaml"
"""It is filed among the sound ones, but Volcano's own CRD refuses one of its fields."""

needs_reference = pytest.mark.skipif(
    not REFERENCE.is_dir(),
    reason="upstream's manifests, CRDs and traces are not beside the checkout",
)


def reference_files(pattern):
    """Parameters for one test per matching file. With none, pytest skips the test."""
    paths = (path for path in sorted(REFERENCE.glob(pattern)) if path != MISSPELT)
    return [pytest.param(path, id=path.name) for path in paths]


def _pause(since):
    """Polls start fast and slow down, because each one costs the servers CPU time too."""
    return min(0.01 + (time.monotonic() - since) / 3, 0.1)


def until(condition, timeout=60):
    """Return the first true result of `condition`, which may also fail by an assertion."""
    started = time.monotonic()
    while True:
        late = time.monotonic() - started > timeout
        try:
            result = condition()
            assert result, f"still {result!r} after {timeout} s"
            return result
        except AssertionError:
            if late:
                raise
        time.sleep(_pause(started))


async def eventually(condition, timeout=30):
    """`until` for async tests. `condition` may return an awaitable."""
    deadline = time.monotonic() + timeout
    while True:
        late = time.monotonic() > deadline
        try:
            result = condition()
            if inspect.isawaitable(result):
                result = await result
            assert result, f"still {result!r} after {timeout} s"
            return result
        except AssertionError:
            if late:
                raise
        await asyncio.sleep(0.02)


def throughout(condition, seconds):
    """For a promise that something doesn't happen although a timer has run out."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert condition()
        time.sleep(0.2)
    assert condition()
