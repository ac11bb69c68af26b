"""Reads, validates and normalises manifests, and builds them from typed models.

The public names are imported on first use, so that importing a submodule doesn't load pydantic.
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
