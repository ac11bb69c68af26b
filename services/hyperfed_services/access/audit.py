"""The audit log: a JSON line for each change and each refusal. It holds no object's content."""

import logging
import os
import sys
from collections import Counter
from collections.abc import Awaitable
from contextvars import ContextVar
from datetime import UTC, datetime
from logging.handlers import WatchedFileHandler
from pathlib import Path
from typing import Any, TypeVar

import orjson

from hyperfed.errors import ConfigError
from hyperfed.jsontypes import Json
from hyperfed_services.access.limits import Limiter
from hyperfed_services.access.roles import acting
from hyperfed_services.store import format as fmt
from hyperfed_services.store.etcd import Result, StoreFullError, Txn
from hyperfed_services.store.mirror import Mirror

log = logging.getLogger(__name__)
T = TypeVar("T")

origin: ContextVar[Json | None] = ContextVar("origin", default=None)
"""The method and the peer of the present call."""

_OBJECTS, _TOKENS = fmt.key(fmt.OBJECTS, ""), fmt.key(fmt.TOKENS, "")
_REFUSALS_PER_SECOND = 50


class _File(WatchedFileHandler):
    """Begins a new file when the old one has been moved away."""

    def _open(self) -> Any:
        descriptor = os.open(self.baseFilename, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        return os.fdopen(descriptor, "a", encoding="utf-8")

    def handleError(self, record: logging.LogRecord) -> None:
        raise


class AuditLog:
    """Hears of changes from the store, so it misses none, whoever makes them."""

    def __init__(self, path: Path, mirror: Mirror) -> None:
        try:
            self._out = logging.StreamHandler(sys.stdout) if str(path) == "-" else _File(path)
        except OSError as error:
            raise ConfigError(f"can't write the audit log {path}: {error.strerror}") from None
        self._mirror = mirror
        self._refusals, self._skipped = Limiter(_REFUSALS_PER_SECOND), Counter[str]()
        mirror.witness = self._witness

    def close(self) -> None:
        self._out.close()

    def record(self, action: str, outcome: str, details: Json) -> None:
        now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        entry = {"time": now, "caller": acting.get().name, "action": action, "outcome": outcome}
        line = orjson.dumps(entry | details | (origin.get() or {})).decode()
        try:
            self._out.handle(logging.makeLogRecord({"msg": line}))
        except OSError as error:
            log.error("can't write the audit log (%s): %s", error.strerror, line)

    def refusal(self, error: Exception, details: Json) -> None:
        """A flood of them must not fill the disk, so the next line counts those left out."""
        name = acting.get().name
        if self._refusals.delay(name):
            self._skipped[name] += 1
            return
        skipped = {"skipped": self._skipped.pop(name)} if name in self._skipped else {}
        self.record("call", "refused", details | {"reason": str(error)} | skipped)

    async def _witness(self, txn: Txn, write: Awaitable[T]) -> T:
        deeds = [
            self._deed(key, value)
            for key, value in txn.writes.items()
            if key.startswith((_OBJECTS, _TOKENS))
        ]
        # Also if the caller hangs up now: etcd may carry the write out all the same.
        outcome = "unknown"
        try:
            result = await write
            outcome = "" if isinstance(result, Result) and not result.done else "done"
            return result
        except StoreFullError:
            outcome = ""
            raise
        finally:
            for action, details in deeds if outcome else ():
                self.record(action, outcome, details)

    def _deed(self, key: str, value: bytes | None) -> tuple[str, Json]:
        if key.startswith(_TOKENS):
            grant = fmt.decode(value) if value else {}
            action = ("revoke" if grant["revoked_at"] else "create") if grant else "delete"
            old = self._mirror.plain[fmt.TOKENS].get(key.removeprefix(_TOKENS), {})
            if old.get("held_at") and old | {"held_at": 0} == grant | {"held_at": 0}:
                action = "confirm"
            given = {"roles": grant.get("roles"), "serviceAccount": grant.get("service_account")}
            details = {"kind": "token", "name": key.removeprefix(_TOKENS)} | given
        else:
            known = self._mirror.revision_of(key)
            action = "delete" if value is None else "update" if known else "create"
            parts = key.removeprefix(_OBJECTS).split("/")
            details = dict(zip(("kind", "namespace", "name"), parts, strict=True))
        return action, {field: text for field, text in details.items() if text}
