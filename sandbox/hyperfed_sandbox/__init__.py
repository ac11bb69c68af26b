"""Runs a whole federation on one machine, with real etcd and API servers and simulated nodes."""

from hyperfed_sandbox.folders import default_folder
from hyperfed_sandbox.sandbox import Sandbox, default_fleet

__all__ = ["Sandbox", "default_fleet", "default_folder"]
