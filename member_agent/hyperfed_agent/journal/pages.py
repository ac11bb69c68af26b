"""Lays the shared journal out as a log of ConfigMaps, called pages. Later pages override earlier.

Changes go to the last page, so one write stores them however many attempts are known. Pages are
deleted oldest first, or an overridden record would come back.
"""

import base64
import zlib
from collections.abc import Iterable
from typing import NamedTuple, Self

import orjson

from hyperfed.errors import ConfigError
from hyperfed.jsontypes import Json
from hyperfed_agent.core.model import Attempt, Record
from hyperfed_agent.journal import local

LABEL = "hyperfed.io/journal"
PAGE_BYTES = 64 << 10
"""A page's size before compression, which leaves about a sixth."""
SPARE_ENTRIES = 500
"""Pages are compacted once their entries exceed twice the live records by this many."""

_PREFIX = "hyperfed-agent-journal-"
_KEY = "records-v1"

Entries = dict[Attempt, Record | None]
"""None means that the attempt's record was deleted."""


class Page(NamedTuple):
    number: int
    version: str
    """The ConfigMap's resourceVersion. Empty if it has yet to be created."""
    entries: Entries

    @property
    def name(self) -> str:
        return f"{_PREFIX}{self.number}"

    @classmethod
    def read(cls, config_map: Json) -> Self:
        metadata = config_map["metadata"]
        try:
            lines = zlib.decompress(base64.b64decode(config_map["binaryData"][_KEY])).splitlines()
            entries = {
                Attempt(*orjson.loads(key)): local.decode(record) if record else None
                for key, record in (line.split(b"\t") for line in lines)
            }
            number = int(metadata["name"].removeprefix(_PREFIX))
        except (KeyError, TypeError, ValueError, zlib.error):
            raise ConfigError(
                f"the ConfigMap {metadata['name']} is damaged, or was written by a newer agent"
            ) from None
        return cls(number, metadata["resourceVersion"], entries)

    def manifest(self) -> Json:
        data = zlib.compress(b"".join(_line(*entry) for entry in self.entries.items()))
        metadata = {"name": self.name, "labels": {LABEL: "true"}, "resourceVersion": self.version}
        return {"metadata": metadata, "binaryData": {_KEY: base64.b64encode(data).decode()}}


def _line(key: Attempt, record: Record | None) -> bytes:
    return b"%s\t%s\n" % (orjson.dumps(tuple(key)), local.encode(record) if record else b"")


class Pages:
    """The pages that are known to be stored in the member."""

    def __init__(self, pages: Iterable[Page] = ()) -> None:
        self.records: dict[Attempt, Record] = {}
        self._homes: dict[Attempt, int] = {}
        self._pages: dict[int, Page] = {}
        self._entries = 0
        for page in sorted(pages, key=lambda page: page.number):
            self.stored(page)

    def extended(self, changes: Iterable[tuple[Attempt, Record | None]]) -> Page:
        """The page to write next. It takes the first change, and as many more as fit."""
        last = next(reversed(self._pages.values()), None)
        size = sum(len(_line(*entry)) for entry in last.entries.items()) if last else 0
        if last and size < PAGE_BYTES:
            page = last._replace(entries=dict(last.entries))
        else:
            page, size = Page(last.number + 1 if last else 0, "", {}), 0
        for key, record in changes:
            page.entries[key] = record
            if (size := size + len(_line(key, record))) >= PAGE_BYTES:
                break
        return page

    def stored(self, page: Page) -> None:
        before = self._pages.get(page.number)
        self._entries += len(page.entries) - (len(before.entries) if before else 0)
        self._pages[page.number] = page
        for key, record in page.entries.items():
            if record:
                self.records[key], self._homes[key] = record, page.number
            else:
                self.records.pop(key, None)
                self._homes.pop(key, None)

    @property
    def surplus(self) -> Page | None:
        """The page to delete next, if too many entries are overridden."""
        wasteful = len(self._pages) > 1 and self._entries > 2 * len(self.records) + SPARE_ENTRIES
        return next(iter(self._pages.values())) if wasteful else None

    def current_in(self, page: Page) -> list[Attempt]:
        """The attempts whose current record is in this page."""
        return [key for key in page.entries if self._homes.get(key) == page.number]

    def deleted(self, page: Page) -> None:
        self._entries -= len(self._pages.pop(page.number).entries)
