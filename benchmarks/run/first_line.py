"""Measures how soon `hyperfed run` prints a job's first line, in a sandbox of the default fleet."""

import os
import random
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.figures import Figure
from hyperfed.bundles.limits import MIB
from hyperfed_sandbox import Sandbox, default_fleet

_FOLDER_MIB, _FILES = 10, 200
_RUNS = 10
_PATIENCE_SECONDS = 60


def _fill(folder: Path, seed: int) -> None:
    """Each run gets other bytes, so that none finds its bundle on the hub or in an agent."""
    chance = random.Random(seed)
    for number in range(_FILES):
        (folder / f"part-{number}").write_bytes(chance.randbytes(_FOLDER_MIB * MIB // _FILES))
    (folder / "train.py").write_text(f"print('run {seed}')\n")


def _seconds(box: Sandbox, folder: Path, seed: int) -> float:
    """From before the command's process starts."""
    _fill(folder, seed)
    words = ("run", "--gpus", "1", "--workdir", ".", "--", sys.executable, "train.py")
    began = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", "hyperfed_cli", *words],
        cwd=folder,
        env=os.environ | {"HYPERFED_CONFIG": str(box.config)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        assert process.stdout
        line, took = process.stdout.readline(), time.perf_counter() - began
        _, errors = process.communicate(timeout=_PATIENCE_SECONDS)
    if line != f"run {seed}\n" or process.returncode:
        raise RuntimeError(f"the job printed {line!r}, and the command said: {errors}")
    return took


def measure() -> list[Figure]:
    with TemporaryDirectory() as root, Sandbox(Path(root, "sandbox")) as box:
        box.up(default_fleet(), run_commands=True)
        (folder := Path(root, "code")).mkdir()
        first, *later = (_seconds(box, folder, seed) for seed in range(_RUNS))
    name = f"first line from a folder of {_FOLDER_MIB} MiB"
    return [
        Figure(f"{name}: a new sandbox's first job", first, "s", at_most=3),
        Figure(f"{name}: median of the next {len(later)}", median(later), "s", at_most=3),
        Figure(f"{name}: slowest of those", max(later), "s", at_most=3),
    ]
