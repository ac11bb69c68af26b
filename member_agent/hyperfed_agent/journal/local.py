"""Stores the journal in SQLite: which attempts were created, were refused or have ended."""

import sqlite3
from collections.abc import Mapping
from pathlib import Path

import orjson

from hyperfed.errors import ConfigError
from hyperfed.kinds.batch.progress import Progress
from hyperfed_agent.core.model import Attempt, FinishedPods, Record, Ref, Verdict

_FORMAT = 2
_SCHEMA = f"""
    PRAGMA journal_mode = WAL;
    -- A commit then outlives the process without waiting for the disk.
    PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS attempts (
        workload_uid TEXT, child TEXT, attempt INTEGER, record BLOB NOT NULL,
        PRIMARY KEY (workload_uid, child, attempt)
    ) WITHOUT ROWID;
    PRAGMA user_version = {_FORMAT};
"""


class Journal:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._db = sqlite3.connect(path)
        except sqlite3.Error as error:
            raise self._fault(error) from error

    def close(self) -> None:
        self._db.close()

    def load(self) -> dict[Attempt, Record]:
        """Read all records. Call it first, since it also sets up a new file."""
        try:
            if self._db.execute("PRAGMA user_version").fetchone()[0] > _FORMAT:
                raise ConfigError(f"the journal {self._path} was written by a newer agent")
            self._db.executescript(_SCHEMA)
            rows = self._db.execute("SELECT workload_uid, child, attempt, record FROM attempts")
            return {Attempt(*key): decode(record) for *key, record in rows}
        except (sqlite3.Error, orjson.JSONDecodeError) as error:
            raise self._fault(error) from error

    def write(self, changes: Mapping[Attempt, Record | None]) -> None:
        """Store all of the changes or none. None deletes."""
        try:
            with self._db:
                self._db.executemany(
                    "REPLACE INTO attempts VALUES (?, ?, ?, ?)",
                    [(*key, encode(record)) for key, record in changes.items() if record],
                )
                self._db.executemany(
                    "DELETE FROM attempts WHERE workload_uid = ? AND child = ? AND attempt = ?",
                    [key for key, record in changes.items() if not record],
                )
        except sqlite3.Error as error:
            raise self._fault(error) from error

    def _fault(self, error: Exception) -> ConfigError:
        return ConfigError(f"can't use the journal {self._path}: {error}")


def encode(record: Record) -> bytes:
    fields = record._asdict()
    if not any(record.progress):
        del fields["progress"]  # The released agent refuses a field that it doesn't know.
    return orjson.dumps(fields, default=tuple)


def decode(data: bytes) -> Record:
    fields = orjson.loads(data)
    fields["ref"] = Ref(*fields["ref"])
    fields["refusal"] = fields["refusal"] and Verdict(*fields["refusal"])
    fields["ends"] = tuple(FinishedPods(*ends) for ends in fields["ends"])
    fields["companions"] = tuple(Ref(*ref) for ref in fields.get("companions", ()))
    fields["progress"] = Progress(*fields.get("progress", ()))
    return Record(**fields)
