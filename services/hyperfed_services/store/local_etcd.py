"""Configures a one-member etcd on loopback, for a hub that wasn't given one."""

from pathlib import Path

from hyperfed_services.runtime.pki import Authority
from hyperfed_services.runtime.processes import free_port
from hyperfed_services.runtime.programs import find_programs

QUOTA_BYTES = 4 * 1024**3


class LocalEtcd:
    """Describes the server; the caller runs `command()`. An old folder opens with its data."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        authority = Authority(self.folder / "pki", "hyperfed-etcd")
        self.client_tls = authority.issue("client")
        self.endpoint = f"https://127.0.0.1:{free_port()}"
        self._server_tls = authority.issue("server")
        self._peer = f"https://127.0.0.1:{free_port()}"

    def command(self, quota: int = QUOTA_BYTES, history: str = "10m") -> list[str]:
        """May download etcd, so call it outside an event loop or in a thread."""
        tls = self._server_tls
        flags: dict[str, object] = {
            "name": "hyperfed",
            "data-dir": self.folder / "data",
            "listen-client-urls": self.endpoint,
            "advertise-client-urls": self.endpoint,
            # Old data remembers its first peer address. That is harmless: nobody dials it.
            "listen-peer-urls": self._peer,
            "initial-advertise-peer-urls": self._peer,
            "initial-cluster": f"hyperfed={self._peer}",
            "auto-compaction-mode": "periodic",
            "auto-compaction-retention": history,
            "quota-backend-bytes": quota,
            # A lone member can't lose an election, so short timeouts only speed up its start.
            # Each heartbeat wakes it, though, so still shorter ones would double its idle CPU use.
            "heartbeat-interval": 50,
            "election-timeout": 250,
            # A start replays the log since the last snapshot, and an entry may have a megabyte.
            "snapshot-count": 1000,
            "max-wals": 2,
            "logger": "zap",
            "log-level": "warn",
        }
        for side in ("", "peer-"):
            flags |= {
                f"{side}cert-file": tls.cert,
                f"{side}key-file": tls.key,
                f"{side}trusted-ca-file": tls.ca,
                f"{side}client-cert-auth": "true",
            }
        program = find_programs("etcd")["etcd"]
        return [str(program), *(f"--{name}={value}" for name, value in flags.items())]
