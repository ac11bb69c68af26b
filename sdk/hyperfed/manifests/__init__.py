"""Read, check and normalise manifests, and build them from typed models.

Names are imported on first use, so that `splitting` and `annotations` come without pydantic.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hyperfed.manifests._exports import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name == "__all__" or name[0].isupper() or name in ("check", "check_json", "load"):
            return getattr(import_module("hyperfed.manifests._exports"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
