"""Finds the programs that the user supplies, and marks the tests that depend on them."""

import os
from pathlib import Path

import psutil
import pytest

from hyperfed.errors import InvalidError

SCHEDULER, CONTROLLERS, WEBHOOKS = "vc-scheduler", "vc-controller-manager", "vc-webhook-manager"
TRAINING_OPERATOR, MPI_OPERATOR = "training-operator", "mpi-operator"
_VOLCANO = (SCHEDULER, CONTROLLERS, WEBHOOKS)

FOLDER = Path(given).absolute() if (given := os.environ.get("HYPERFED_PEER_BIN")) else None
"""None where the tests run on the stand-in."""


def check(folder):
    """Refuse a folder that can't give us a whole Volcano."""
    wanted = f"a folder with {', '.join(_VOLCANO)}; see docs/how-to/test-on-volcano.md"
    if folder is None:
        raise InvalidError(f"set PEER_BIN to {wanted}")
    if not folder.is_dir():
        raise InvalidError(f"{folder} is not a folder. PEER_BIN must be {wanted}")
    if missing := [name for name in _VOLCANO if not (folder / name).is_file()]:
        raise InvalidError(f"{folder} lacks {', '.join(missing)}. PEER_BIN must be {wanted}")
    for program in (folder / name for name in (*_VOLCANO, TRAINING_OPERATOR, MPI_OPERATOR)):
        if program.exists() and not os.access(program, os.X_OK):
            raise InvalidError(f"{program} is not executable")


def why_not(operator, folder=FOLDER):
    """What keeps an operator from running, if anything."""
    if not (folder / operator).is_file():
        return f"{folder} has no {operator}"
    # Neither operator has a flag for the address that it listens on.
    if any(stats.isup and name != "lo" for name, stats in psutil.net_if_stats().items()):
        return f"{operator} listens on every interface, and this network has more than loopback"
    return ""


def _skip(reason):
    return pytest.mark.skipif(bool(reason), reason=reason or "")


needs_training_operator = _skip(FOLDER and why_not(TRAINING_OPERATOR))
needs_mpi_operator = _skip(why_not(MPI_OPERATOR) if FOLDER else "it needs `make test-volcano`")
needs_coscheduling = _skip(FOLDER and "only the stand-in has scheduler-plugins")
