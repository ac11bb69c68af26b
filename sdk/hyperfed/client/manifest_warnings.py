"""Issues warnings about manifests, at the line of the user's code that made the call."""

import sys
import warnings

from hyperfed.errors import ManifestWarning, Problem


def warn(problem: Problem) -> None:
    level, frame = 2, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        level, frame = level + 1, frame.f_back
    warnings.warn(str(problem), ManifestWarning, stacklevel=level)
