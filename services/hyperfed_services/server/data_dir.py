"""Locks a hub's data folder and opens its store, for the hub itself or for a restore."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import filelock

from hyperfed.errors import ConfigError, HyperfedError
from hyperfed_services.maintenance.compaction import maintain_own_etcd
from hyperfed_services.runtime.clock import Clock
from hyperfed_services.settings import HubSettings
from hyperfed_services.store.etcd import Etcd
from hyperfed_services.store.own_etcd import OwnEtcd

log = logging.getLogger(__name__)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / "hub.lock").acquire(timeout=1)
    except filelock.Timeout:
        raise ConfigError(f"another hub is running on {folder}") from None
    except OSError as error:
        raise ConfigError(f"can't use {folder} as data folder: {error.strerror}") from None
    with lock:
        yield


@asynccontextmanager
async def open_store(settings: HubSettings, clock: Clock) -> AsyncIterator[Etcd]:
    """Yields the etcd client. A task's HyperfedError is raised by itself, not in a group."""
    endpoints = settings.etcd.endpoints if settings.etcd else ()
    if settings.etcd and not endpoints:
        raise ConfigError("--etcd names no address")
    if not settings.plaintext and any(address.startswith("http://") for address in endpoints):
        raise ConfigError("an etcd without TLS needs --insecure-plaintext")
    if settings.etcd and not (settings.etcd.cert or settings.plaintext):
        log.warning("without --etcd-cert, whoever reaches etcd can read and change the store")
    with _locked(settings.data_dir):
        try:
            async with asyncio.TaskGroup() as tasks:
                if settings.etcd:
                    etcd = Etcd(settings.etcd, clock)
                    jobs = [etcd.probe()]
                else:
                    own = OwnEtcd(settings.data_dir / "etcd", clock, settings.quota)
                    etcd = Etcd(own.settings, clock)
                    jobs = [etcd.probe(), own.run(), maintain_own_etcd(etcd, settings.quota, clock)]
                running = [tasks.create_task(job, name="etcd") for job in jobs]
                try:
                    yield etcd
                finally:
                    for task in running:
                        if not task.cancelling():
                            task.cancel()
                    await etcd.close()
        except* HyperfedError as group:
            error: BaseException = group
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            raise error from None
