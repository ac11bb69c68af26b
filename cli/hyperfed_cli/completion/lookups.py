"""Fetches names from the hub for completion.

A user is waiting, so it gives up early and silently.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from threading import Thread
from typing import TYPE_CHECKING

from hyperfed.errors import ForbiddenError, HyperfedError
from hyperfed.registry import KINDS, NAMESPACE, kinds_added_by
from hyperfed_cli.completion.position import Position
from hyperfed_cli.options import connect

if TYPE_CHECKING:
    from hyperfed import Client

_PATIENCE_SECONDS = 2


def ask(at: Position, question: Callable[["Client"], Iterable[str]]) -> list[str]:
    """Run `question` against the hub, and return the names that arrived in time."""
    found: list[str] = []

    def gather() -> None:
        # A RuntimeError comes of an unknown ~user.
        with suppress(HyperfedError, RuntimeError, UnicodeError), _connect(at) as hub:
            for name in question(hub):
                found.append(name)

    # The client's timeout bounds a call, and a question may take many.
    asking = Thread(target=gather, daemon=True)
    asking.start()
    asking.join(_PATIENCE_SECONDS)
    return found.copy()


def _connect(at: Position) -> "Client":
    config = at.values.get("config")
    path = Path(config).expanduser() if config else None
    return connect(path, at.values.get("namespace"), timeout=_PATIENCE_SECONDS)


def namespaces(hub: "Client") -> Iterator[str]:
    """A namespace needs no object of its own, so those in use count too."""
    yield from hub.whoami().roles
    with suppress(ForbiddenError):
        yield from (item.name for item in hub.list(NAMESPACE.key))
        for kind in KINDS:
            if kind.runs:
                yield from (item.namespace for item in hub.list(kind.key, all_namespaces=True))


def defined_kinds(hub: "Client") -> list[str]:
    return [kind.key for kind in kinds_added_by(hub.definitions())]


def parts(hub: "Client", target: Sequence[str], part: str) -> list[str]:
    bare = len(target) == 1 and "/" not in target[0]
    status = hub.get(*[hub.resolve(target[0])] if bare else target).status
    if part == "child":
        return [child.name for child in status.children]
    return [step.name for step in status.steps]
