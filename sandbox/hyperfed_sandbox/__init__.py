"""A local federation: real etcd and API servers, simulated nodes."""

from hyperfed_sandbox.folders import default_folder
from hyperfed_sandbox.sandbox import Sandbox, default_fleet

__all__ = ["Sandbox", "default_fleet", "default_folder"]
