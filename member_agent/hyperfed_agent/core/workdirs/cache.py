"""Decides which bundles to download into the agent's cache, and which to evict from it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntEnum

from hyperfed.bundles.limits import MAX_ARCHIVE_BYTES
from hyperfed_agent.core.workdirs.work import Bundle, Download, Evict, Failure, Stop, Tries, Work

CACHE_BYTES = 2 << 30
DOWNLOADS = 4
KEEP_SECONDS = 300
"""How long a bundle that no attempt needs is kept, for an array's next task or a rerun."""


class Demand(IntEnum):
    """How urgently a bundle is needed. Only a more urgent one can take its room."""

    NONE = 0
    DELIVERED = 1
    """The pods of a running attempt have it, and one may be replaced."""
    COMING = 2
    """A pod will need it once it has started."""
    WAITING = 3


@dataclass(slots=True)
class Entry:
    size: int = 0
    whole: bool = False
    """This process has checked the file's hash."""
    downloading: bool = False
    demand: Demand = Demand.NONE
    expires: float = math.inf
    tries: Tries = field(default_factory=Tries)

    @property
    def room(self) -> int:
        """A download's size isn't known beforehand."""
        return MAX_ARCHIVE_BYTES if self.downloading else self.size


class Cache:
    def __init__(self) -> None:
        self.entries: dict[Bundle, Entry] = {}

    def downloaded(self, bundle: Bundle, size: int, failure: Failure | None, now: float) -> None:
        entry = self.entries[bundle]
        entry.size, entry.whole, entry.downloading = size, not failure, False
        if failure:
            entry.tries.failed(failure, now)
        else:
            entry.tries = Tries()

    def timers(self) -> Iterator[float]:
        for entry in self.entries.values():
            yield from (entry.expires, entry.tries.due)

    def plan(self, demands: Mapping[Bundle, Demand], now: float) -> Iterator[Work]:
        for bundle in {**self.entries, **demands}:
            entry = self.entries.get(bundle) or self.entries.setdefault(bundle, Entry())
            entry.demand = demands.get(bundle, Demand.NONE)
            entry.expires = math.inf if entry.demand else min(entry.expires, now + KEEP_SECONDS)
            if entry.demand < Demand.COMING:
                entry.tries = Tries()
                if entry.downloading:
                    entry.downloading, entry.size = False, 0
                    yield from (Stop(Download(bundle)), Evict(bundle))
            if entry.expires <= now:
                del self.entries[bundle]
                yield Evict(bundle)
        yield from self._start_downloads(now)

    def _start_downloads(self, now: float) -> Iterator[Work]:
        free = DOWNLOADS - sum(entry.downloading for entry in self.entries.values())
        due = [
            (bundle, entry)
            for bundle, entry in self.entries.items()
            if entry.demand >= Demand.COMING and entry.tries.due <= now
            if not (entry.whole or entry.downloading)
        ]
        for bundle, entry in sorted(due, key=lambda pair: (-pair[1].demand, pair[1].tries.due)):
            if free and (victims := self._victims(entry)) is not None:
                for victim in victims:
                    self.entries[victim].size, self.entries[victim].whole = 0, False
                    yield Evict(victim)
                free, entry.downloading = free - 1, True
                yield Download(bundle)

    def _victims(self, wanted: Entry) -> list[Bundle] | None:
        """The bundles to evict so that another fits, or None if it has to wait."""
        used = sum(entry.room for entry in self.entries.values() if entry is not wanted)
        excess, victims = used + MAX_ARCHIVE_BYTES - CACHE_BYTES, []
        order = sorted(self.entries.items(), key=lambda pair: (pair[1].demand, pair[1].expires))
        for bundle, entry in order:
            if excess > 0 and entry.demand < wanted.demand and entry.size and not entry.downloading:
                excess -= entry.size
                victims.append(bundle)
        return victims if excess <= 0 else None
