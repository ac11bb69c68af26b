"""Builds the hub's view of a store in the test's own process."""

from hyperfed_services.runtime.clock import SYSTEM_CLOCK
from hyperfed_services.store.watch_cache import WatchCache
from hyperfed_services.store.writer import StoreWriter


def open_writer(etcd, clock=SYSTEM_CLOCK):
    return StoreWriter(etcd, WatchCache(etcd, clock), clock)
