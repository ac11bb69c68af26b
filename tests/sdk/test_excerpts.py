"""Tests which lines of a failed container's log are quoted."""

import pytest

from hyperfed.logs.excerpts import excerpt

HEADER = "Traceback (most recent call last):"
SOURCE = "1231 10:00:00.000000 7 site-packages/torch/distributed/elastic/multiprocessing/api.py:1]"
DIED = f"E{SOURCE} failed (exitcode: -9) local_rank: 0"


def traceback(error, prefix="", depth=1):
    frames = [line for n in range(depth) for line in (f'  File "a.py", line {n}', f"    f{n}()")]
    return [prefix + line for line in (HEADER, *frames, error)]


def torchrun_end(ranks=1):
    error = "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: "
    return [
        *[f"W{SOURCE} Sending process 8 closing signal SIGTERM"] * (ranks - 1),
        DIED,
        *traceback(error, depth=8),
        *(f"  field {n} : of rank {rank} {'.' * 60}" for rank in range(ranks) for n in range(7)),
        "=" * 60,
    ]


BOOM = traceback("ValueError: boom")
FIRST, SECOND = traceback("ValueError: boom", "[rank3]: "), traceback("Reset", "[rank0]: ")
STEPS = [f"step {n}" for n in range(40)]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([], []),
        (STEPS, STEPS[-15:]),
        ([*STEPS, *BOOM], BOOM),
        ([*traceback("Handled"), *STEPS, *BOOM], BOOM),
        ([*STEPS, *BOOM, *torchrun_end(8)], [*BOOM, DIED]),
        ([*FIRST, *SECOND, *STEPS, *torchrun_end(2)], FIRST),
        ([line for pair in zip(FIRST, SECOND, strict=True) for line in pair], FIRST),
        (["[rank0]: hello", *BOOM], BOOM),
        ([*STEPS, *torchrun_end(8)], [*STEPS[-14:], DIED]),
        (torchrun_end()[1:], torchrun_end()[-15:]),
        ([*BOOM, *STEPS], [*BOOM, *STEPS[:8], "...", *STEPS[-2:]]),
        (traceback("Deep", depth=30), [HEADER, "...", *traceback("Deep", depth=30)[-8:]]),
    ],
)
def test_it_is_the_scripts_traceback_or_else_the_last_lines(lines, expected):
    assert excerpt(lines) == expected
