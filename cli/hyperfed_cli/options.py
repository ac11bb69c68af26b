"""Defines the options and arguments that several commands share. They follow kubectl's."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from enum import StrEnum
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from hyperfed.errors import ConfigError, InvalidError, NotFoundError
from hyperfed.jsontypes import Json
from hyperfed.registry import KINDS, Kind, find_kind, kind_of, kinds_added_by, means_kind
from hyperfed_cli.output import complain

if TYPE_CHECKING:
    from hyperfed import Client
    from hyperfed.config import ClientConfig
    from hyperfed.manifests import Loaded

ConfigOption = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", help="The file that says how to reach the hub."),
]
NamespaceOption = Annotated[
    str | None,
    typer.Option(
        "--namespace", "-n", metavar="NAME", help="The namespace; the config's if not given."
    ),
]
AllNamespaces = Annotated[bool, typer.Option("--all-namespaces", "-A", help="In every namespace.")]
SelectorOption = Annotated[
    str,
    typer.Option(
        "--selector", "-l", metavar="SELECTOR", help="A label selector, such as team=vision."
    ),
]
FieldSelectorOption = Annotated[
    str, typer.Option("--field-selector", metavar="SELECTOR", help="Such as status.phase=Failed.")
]
Every = Annotated[bool, typer.Option("--all", help="All objects of the kind.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Check, and change nothing.")]
ClientDryRun = Annotated[bool, typer.Option("--client-dry-run", hidden=True)]
"""What `--dry-run=client` is respelled to, in the commands that can do without the hub."""
Restart = Annotated[
    bool, typer.Option("--restart", help="Let a template edit replace running children.")
]
IgnoreNotFound = Annotated[
    bool, typer.Option("--ignore-not-found", help="A missing object is no failure.")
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
    typer.Argument(
        metavar="OBJECT", help="JOB..., KIND [NAME]..., or KIND/NAME...", show_default=False
    ),
]


class ApplyForm(StrEnum):
    JSON = "json"
    YAML = "yaml"
    NAME = "name"


Output = Annotated[ApplyForm | None, typer.Option("--output", "-o", help="Print the result.")]


@dataclass
class _Defaults:
    """The options that were given before the command's name."""

    config: Path | None = None
    namespace: str | None = None
    settings: "dict[Path | None, ClientConfig]" = field(default_factory=dict)
    """The results of `settings`, so that a command asks the hub at most once."""


defaults = _Defaults()
_ISSUED_TOKEN = "hft1."
"""Begins a token from `token create`, whose roles never change."""


def connect(config: Path | None, namespace: str | None = None, **options: float) -> "Client":
    from hyperfed import Client

    namespace = namespace or defaults.namespace
    source = config or defaults.config if namespace else settings(config, **options)
    return Client(source, namespace=namespace, **options)


def settings(config: Path | None, **options: float) -> "ClientConfig":
    """Read the config. If it has no namespace and the token has only one, that is the default.

    Such a token can do nothing in any other, so this turns only refusals into successes.
    """
    from hyperfed import Client
    from hyperfed.config import find_config

    if (path := config or defaults.config) not in defaults.settings:
        found = find_config(path)
        if not found.namespace and found.token.startswith(_ISSUED_TOKEN):
            with Client(found, namespace=None, **options) as hub:
                places = list(hub.whoami().roles)
            if len(places) == 1 and places != ["*"]:
                found = replace(found, namespace=places[0])
        defaults.settings[path] = found
    return defaults.settings[path]


def default_namespace(config: Path | None, namespace: str | None, *, offline: bool = False) -> str:
    """Return the namespace that a command works in. It needs no config."""
    from hyperfed.config import find_config

    if given := namespace or defaults.namespace:
        return given
    with suppress(ConfigError):
        found = find_config(config or defaults.config) if offline else settings(config)
        return found.namespace or "default"
    return "default"


def hub_definitions(config: Path | None, **options: float) -> list[Json]:
    """Return the hub's definitions, or none without a config, so that a typo is reported."""
    try:
        hub = connect(config, "default", **options)
    except ConfigError:
        return []
    with hub:
        return hub.definitions()


def load(
    files: Sequence[str],
    namespace: str | None,
    *,
    default: str = "",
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
        default_namespace=default,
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


def key_edits(words: Sequence[str]) -> Json:
    """Read KEY=VALUE and KEY- as a merge patch of labels or annotations."""
    edits: Json = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not equals and not key.endswith("-"):
            raise typer.BadParameter(f"write {word}=VALUE to set it, or {word}- to remove it")
        edits[key if equals else key[:-1]] = value if equals else None
    return edits


class Target(NamedTuple):
    kind: Kind
    name: str = ""
    """Empty for all of the kind."""
    namespace: str | None = None

    def __str__(self) -> str:
        return f"{self.kind.key}/{self.name}"


EVERY_WORKLOAD = ("all", "workloads")
LISTED_ONLY = {
    "gpus": ("gpus", "gpu"),
    "nodes": ("nodes", "node", "no"),
    "strays": ("strays", "stray"),
    "pods": ("pods", "pod", "po"),
    "events": ("events", "event", "ev"),
}
"""What `get` lists although the hub stores no such objects, with the words for each."""


def listed_only(word: str) -> str:
    """Return the key in `LISTED_ONLY` that the word means, if any."""
    return next((key for key, words in LISTED_ONLY.items() if word.lower() in words), "")


def _kinds(text: str, stored: Callable[[], list[Json]]) -> list[Kind]:
    if text in EVERY_WORKLOAD:
        kinds = dict.fromkeys([*KINDS, *kinds_added_by(stored())])
        return [kind for kind in kinds if kind.workload]
    if not set(EVERY_WORKLOAD).isdisjoint(words := text.split(",")):
        return list(dict.fromkeys(kind for word in words for kind in _kinds(word, stored)))
    if key := next(filter(None, map(listed_only, text.split(","))), ""):
        raise typer.BadParameter(f"the hub stores no {key}; `get {key}` shows them, by themselves")
    with suppress(InvalidError):
        return [find_kind(word) for word in text.split(",")]
    defined = list(kinds_added_by(stored()))
    try:
        return [find_kind(word, defined) for word in text.split(",")]
    except InvalidError as error:
        raise typer.BadParameter(str(error)) from None


def _is_kind(word: str, stored: Callable[[], list[Json]]) -> bool:
    """Whether the word is meant as a kind. It then never names a job."""
    if word in EVERY_WORKLOAD or "," in word or listed_only(word) or means_kind(word):
        return True
    return means_kind(word, kinds_added_by(stored()))


def warn_if_kind(kind: Kind, name: str) -> None:
    """Warn of a new job's name that commands would read as a kind."""
    if _is_kind(name, list):
        complain(f"warning: {name} is also a kind, so in commands write {kind.key}/{name}")


def _by_name(
    names: Sequence[str],
    namespace: str | None,
    config: Path | None,
    stored: Callable[[], list[Json]],
    missing_ok: bool,
) -> list[Target]:
    """Resolve bare names. They mean only jobs and flows, so none can delete a queue or a Secret."""
    if word := next((word for word in names[1:] if _is_kind(word, stored)), ""):
        raise typer.BadParameter(f"{word} is a kind; put it first, or write KIND/NAME")
    found = []
    for position, name in enumerate(names):
        try:
            with connect(config, namespace) as hub:
                key = hub.resolve(name).partition("/")[0]
            found.append(Target(_kinds(key, stored)[0], name))
        except (ConfigError, NotFoundError) as error:
            spellings = [word for kind in KINDS for word in (kind.key, kind.plural)]
            near = [] if position else get_close_matches(name.lower(), spellings, 1, 0.85)
            # A job may well be called rayjob-1, and a script may delete it twice.
            near = [] if near and (near[0] in name or (missing_ok and not names[1:])) else near
            if near or (names[1:] and not position and isinstance(error, NotFoundError)):
                # In `delete confgmap sft`, the job sft isn't meant.
                hint = f" (did you mean {near[0]}?)" if near else ""
                raise typer.BadParameter(f"there is no kind {name!r}{hint}, and {error}") from None
            if not missing_ok or isinstance(error, ConfigError):
                raise
    return found


def pod_names(words: Sequence[str]) -> list[str] | None:
    """Read `pod [NAME]...` or `pod/NAME...`. Returns None if the words mean something else."""
    if words and listed_only(words[0]) == "pods":
        return list(words[1:])
    pairs = [word.partition("/") for word in words]
    if pairs and all(name and listed_only(kind) == "pods" for kind, _, name in pairs):
        return [name for _, _, name in pairs]
    return None


def one_target(words: Sequence[str], namespace: str | None, config: Path | None) -> Target:
    """Read words that name exactly one object."""
    wanted = targets(words, None, namespace, config)
    if len(wanted) != 1 or not wanted[0].name:
        raise typer.BadParameter("name one object, as NAME, KIND NAME or KIND/NAME")
    return wanted[0]


def targets(
    words: Sequence[str] | None,
    files: Sequence[str] | None,
    namespace: str | None,
    config: Path | None = None,
    *,
    missing_ok: bool = False,
) -> list[Target]:
    """Read the objects that a command names. With `missing_ok`, unknown bare names are left out."""
    if bool(words) == bool(files):
        raise typer.BadParameter("give a kind, such as `hyperjob NAME`, a job's name, or -f FILE")
    stored = cache(partial(hub_definitions, config))
    if not words:
        home = default_namespace(config, namespace)
        objects = load(files or (), namespace, default=home, quiet=True, hub=stored).objects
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
        if not _is_kind(words[0], stored):
            return _by_name(words, namespace, config, stored, missing_ok)
        return [Target(kind, name) for kind in _kinds(words[0], stored) for name in names]
    pairs = [word.partition("/") for word in words]
    if not all(kind and name for kind, _, name in pairs):
        raise typer.BadParameter("write every object as KIND/NAME, or none")
    return [Target(kind, name) for word, _, name in pairs for kind in _kinds(word, stored)]


def each_named(
    hub: "Client",
    wanted: Sequence[Target],
    selector: str,
    *,
    every: bool,
    everywhere: bool = False,
    field_selector: str = "",
) -> list[Target]:
    """Resolve the targets to named objects. A bare kind needs a selector or --all."""
    from hyperfed_cli.field_selectors import field_matcher

    named, matches = [], field_matcher(field_selector)
    for target in wanted:
        if target.name:
            if selector or field_selector or every or everywhere:
                raise typer.BadParameter("a name doesn't go with a selector, --all or -A")
            named.append(target)
        elif selector or field_selector or every:
            found = hub.list(target.kind.key, selector=selector, all_namespaces=everywhere)
            # A derived policy has no UID: it is only shown, and nothing can be done to it.
            chosen = (i for i in found if i.metadata.uid and matches(i.to_dict()))
            named += [Target(target.kind, i.name, i.namespace) for i in chosen]
        else:
            raise typer.BadParameter(f"name a {target.kind.key}, or use -l or --all")
    return named
