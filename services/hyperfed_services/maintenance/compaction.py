"""Compacts etcd's history, and defragments the hub's own etcd."""

import logging
from collections import deque
from contextlib import suppress

from aetcd import rpc

from hyperfed.errors import ExpiredError, UnavailableError
from hyperfed_services.runtime.clock import Clock
from hyperfed_services.store.etcd import Etcd

log = logging.getLogger(__name__)
_SLOW_SECONDS = 300
_CHECK_SECONDS = 2
_WORTH_DEFRAGMENTING = 64 << 20
_ROOMY = 0.9
"""The share of the quota above which the next few writes would raise the alarm again."""


async def _compact(etcd: Etcd, revision: int) -> None:
    with suppress(ExpiredError):  # Someone has compacted further.
        request = rpc.CompactionRequest(revision=revision, physical=True)
        await etcd.call("kv", "Compact", request, _SLOW_SECONDS)


async def compact_history(etcd: Etcd, seconds: float, clock: Clock) -> None:
    """Drop what was overwritten more than `seconds` ago."""
    marks: deque[tuple[float, int]] = deque()
    compacted = 0
    while True:
        with suppress(UnavailableError):
            revision, due = await etcd.revision(), compacted
            marks.append((clock.monotonic(), revision))
            while marks and marks[0][0] <= clock.monotonic() - seconds:
                due = marks.popleft()[1]
            if due > compacted:
                await _compact(etcd, due)
                compacted = due
        await clock.sleep(max(seconds / 10, 0.1))


async def maintain_own_etcd(etcd: Etcd, quota: int, clock: Clock) -> None:
    """Defragments etcd and clears its alarm. It needs no leader: a full etcd can't elect one."""
    tried = 0
    while True:
        with suppress(UnavailableError):
            status = await etcd.call("maintenance", "Status", rpc.StatusRequest())
            unused = status.dbSize - status.dbSizeInUse
            # Only a refused write raises the alarm, so the file may be full without one.
            if status.dbSize >= quota or any("NOSPACE" in error for error in status.errors):
                revision = etcd.compactable(status.header.revision)
                # Only a deletion can make another try worthwhile.
                if revision != tried:
                    await _recover(etcd, revision, quota)
                    tried = revision
            else:
                tried = 0
                if unused > max(status.dbSizeInUse, _WORTH_DEFRAGMENTING):
                    await _defragment(etcd)
        await clock.sleep(_CHECK_SECONDS)


async def _defragment(etcd: Etcd) -> None:
    await etcd.call("maintenance", "Defragment", rpc.DefragmentRequest(), _SLOW_SECONDS)


async def _recover(etcd: Etcd, revision: int, quota: int) -> None:
    await _compact(etcd, revision)
    await _defragment(etcd)
    status = await etcd.call("maintenance", "Status", rpc.StatusRequest())
    if status.dbSize > quota * _ROOMY:
        log.error("etcd is full; delete what is no longer needed, or raise --etcd-quota")
        return
    request = rpc.AlarmRequest(
        action="DEACTIVATE", memberID=status.header.member_id, alarm="NOSPACE"
    )
    await etcd.call("maintenance", "Alarm", request)
    log.info("etcd has room again")
