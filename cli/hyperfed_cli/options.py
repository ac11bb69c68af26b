"""Defines the options and arguments that several commands share. They follow kubectl's."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from hyperfed.errors import ConfigError, InvalidError
from hyperfed.jsontypes import Json
from hyperfed.registry import KINDS, Kind, find_kind, kind_of, kinds_added_by
from hyperfed_cli.output import complain

if TYPE_CHECKING:
    from hyperfed import Client
    from hyperfed.manifests import Loaded

ConfigOption = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", help="The file that says how to reach the hub."),
]
NamespaceOption = Annotated[
    str | None,
    typer.Option(
        "--namespace", "-n", metavar="NAME", help="The namespace; `default` if not given."
    ),
]
AllNamespaces = Annotated[bool, typer.Option("--all-namespaces", "-A", help="In every namespace.")]
SelectorOption = Annotated[
    str,
    typer.Option(
        "--selector", "-l", metavar="SELECTOR", help="A label selector, such as team=vision."
    ),
]
_FILES = typer.Option(
    "--filename",
    "-f",
    metavar="PATH",
    help="A file, a folder, or - for standard input. Repeatable.",
)
Files = Annotated[list[str], _FILES]
OptionalFiles = Annotated[list[str] | None, _FILES]
Words = Annotated[
    list[str] | None,
    typer.Argument(metavar="OBJECT", help="KIND [NAME]..., or KIND/NAME...", show_default=False),
]


@dataclass
class _Defaults:
    """The options that were given before the command's name."""

    config: Path | None = None
    namespace: str | None = None


defaults = _Defaults()


def connect(config: Path | None, namespace: str | None = None, **options: float) -> "Client":
    from hyperfed import Client

    return Client(config or defaults.config, namespace=namespace or defaults.namespace, **options)


def hub_definitions(config: Path | None, **options: float) -> list[Json]:
    """Return the hub's definitions, or none without a config, so that a typo is reported."""
    try:
        hub = connect(config, None, **options)
    except ConfigError:
        return []
    with hub:
        return hub.definitions()


def load(
    files: Sequence[str],
    namespace: str | None,
    *,
    quiet: bool = False,
    hub: Callable[[], list[Json]] | None = None,
    skip_unheld: bool = False,
    for_tree: bool = False,
) -> "Loaded":
    """Load manifests. `hub` returns the stored definitions, and is called only if needed."""
    from hyperfed.manifests import loading

    inputs = loading.read(files)
    loaded = loading.load(
        inputs,
        namespace=namespace or defaults.namespace,
        definitions=hub() if hub and loading.lacks_definitions(inputs) else (),
        skip_unheld=skip_unheld,
        for_tree=for_tree,
    )
    for warning in () if quiet else loaded.warnings:
        complain(f"warning: {warning}")
    return loaded


def seconds(text: str, flag: str, *, signed: bool = False) -> float:
    from hyperfed.manifests.validation.annotations import parse_duration

    try:
        value = parse_duration(f"{text}s" if text.replace(".", "", 1).isdigit() else text)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=flag) from None
    if value < 0 and not signed:
        raise typer.BadParameter("must not be negative", param_hint=flag)
    return value


class Target(NamedTuple):
    kind: Kind
    name: str = ""
    """Empty for all of the kind."""
    namespace: str | None = None

    def __str__(self) -> str:
        return f"{self.kind.key}/{self.name}"


EVERY_WORKLOAD = ("all", "workloads")


def _kinds(text: str, stored: Callable[[], list[Json]]) -> list[Kind]:
    if text in EVERY_WORKLOAD:
        kinds = dict.fromkeys([*KINDS, *kinds_added_by(stored())])
        return [kind for kind in kinds if kind.workload]
    with suppress(InvalidError):
        return [find_kind(word) for word in text.split(",")]
    defined = list(kinds_added_by(stored()))
    try:
        return [find_kind(word, defined) for word in text.split(",")]
    except InvalidError as error:
        raise typer.BadParameter(str(error)) from None


def targets(
    words: Sequence[str] | None,
    files: Sequence[str] | None,
    namespace: str | None,
    config: Path | None = None,
) -> list[Target]:
    if bool(words) == bool(files):
        raise typer.BadParameter("give a kind, such as `hyperjob NAME`, or else -f FILE")
    stored = cache(partial(hub_definitions, config))
    if not words:
        objects = load(files or (), namespace, quiet=True, hub=stored).objects
        if not all(obj["metadata"].get("name") for obj in objects):
            raise InvalidError("an object with only generateName can't be found by its file")
        return [
            Target(kind_of(obj), obj["metadata"]["name"], obj["metadata"].get("namespace"))
            for obj in objects
        ]
    if not any("/" in word for word in words):
        names = words[1:] or [""]
        if "" in words:
            raise typer.BadParameter("a name can't be empty")
        return [Target(kind, name) for kind in _kinds(words[0], stored) for name in names]
    pairs = [word.partition("/") for word in words]
    if not all(kind and name for kind, _, name in pairs):
        raise typer.BadParameter("write every object as KIND/NAME, or none")
    return [Target(kind, name) for word, _, name in pairs for kind in _kinds(word, stored)]


def each_named(
    hub: "Client", wanted: Sequence[Target], selector: str, *, every: bool, everywhere: bool = False
) -> list[Target]:
    """Resolve the targets to named objects. A bare kind needs a selector or --all."""
    named = []
    for target in wanted:
        if target.name:
            if selector or every or everywhere:
                raise typer.BadParameter("a name doesn't go with -l, --all or -A")
            named.append(target)
        elif selector or every:
            found = hub.list(target.kind.key, selector=selector, all_namespaces=everywhere)
            # A derived policy has no UID: it is only shown, and nothing can be done to it.
            named += [Target(target.kind, i.name, i.namespace) for i in found if i.metadata.uid]
        else:
            raise typer.BadParameter(f"name a {target.kind.key}, or use -l or --all")
    return named
