"""How a hub is to run."""

from dataclasses import dataclass
from pathlib import Path

from hyperfed_hub.scheduler import HOLD_AFTER
from hyperfed_services.store.etcd import EtcdSettings


@dataclass(frozen=True, slots=True)
class HubSettings:
    data_dir: Path
    listen: str = "127.0.0.1:7443"
    advertise: str = ""
    """The address that clients are told to dial, if it isn't `listen`."""
    etcd: EtcdSettings | None = None
    """None makes the hub run its own, in `data_dir`."""
    plaintext: bool = False
    hold_after: float = HOLD_AFTER
