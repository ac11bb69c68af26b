"""Runs the hub's own etcd, and starts it again when it dies."""

import asyncio
import logging
import subprocess
from pathlib import Path

from hyperfed.errors import HyperfedError
from hyperfed_services.runtime.clock import Clock
from hyperfed_services.runtime.processes import spawn
from hyperfed_services.store.etcd import EtcdSettings
from hyperfed_services.store.local_etcd import QUOTA_BYTES, LocalEtcd

log = logging.getLogger(__name__)
_POLL_SECONDS = 0.2
_STEADY_SECONDS = 5
_QUICK_DEATHS = 5


class OwnEtcd:
    def __init__(self, folder: Path, clock: Clock, quota: int = QUOTA_BYTES) -> None:
        self._clock = clock
        self._quota = quota
        etcd = LocalEtcd(folder)
        tls = etcd.client_tls
        self.settings = EtcdSettings((etcd.endpoint,), tls.ca, tls.cert, tls.key)
        self._etcd, self._log = etcd, folder / "etcd.log"

    async def run(self) -> None:
        """Until cancelled, or until etcd has shown that it can't run."""
        # The leader compacts, as it does on any other etcd.
        command = await asyncio.to_thread(self._etcd.command, self._quota, "0")
        quick_deaths = 0
        while quick_deaths < _QUICK_DEATHS:
            process, started = spawn(command, log=self._log), self._clock.monotonic()
            try:
                while process.poll() is None:
                    await self._clock.sleep(_POLL_SECONDS)
            finally:
                process.terminate()
                try:
                    await asyncio.to_thread(process.wait, 2)
                except subprocess.TimeoutExpired:
                    process.kill()
                    process.wait()
            log.warning("etcd ended with status %s; starting it again", process.returncode)
            failed = process.returncode > 0 and self._clock.monotonic() - started < _STEADY_SECONDS
            quick_deaths = quick_deaths + 1 if failed else 0
        last = self._log.read_text(errors="replace").strip().rpartition("\n")[2][:500]
        raise HyperfedError(f"etcd won't start; the last line of {self._log} is: {last}")
