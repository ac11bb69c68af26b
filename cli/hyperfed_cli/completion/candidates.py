"""Lists the words that can complete a command line at the cursor."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from typer.core import TyperArgument, TyperGroup, TyperOption

from hyperfed.registry import KINDS, means_kind
from hyperfed_cli.completion import lookups
from hyperfed_cli.completion.position import Position
from hyperfed_cli.options import LISTED_ONLY, listed_only
from hyperfed_cli.output import one_line
from hyperfed_cli.printers.views import FORMS

if TYPE_CHECKING:
    from hyperfed import Client

_FILES = ":files"
_PATH = re.compile(r"\W*(file|path|dir|directory|folder)\W*", re.IGNORECASE)
_CONDITIONS = ("Pending", "Starting", "Running", "Suspended", "Completed", "Failed", "Finished")
_FIELDS = ("metadata.name=", *(f"status.phase={p}" for p in _CONDITIONS if p != "Finished"))
_FIXED_VALUES: dict[tuple[str, str], Iterable[str]] = {
    ("get", "output"): FORMS,
    ("get", "sort_by"): (".metadata.name", ".metadata.creationTimestamp", ".status.phase"),
    ("get", "field_selector"): _FIELDS,
    ("delete", "field_selector"): _FIELDS,
    ("wait", "goal"): ("delete", "jsonpath=", *(f"condition={name}" for name in _CONDITIONS)),
}
_FOR_WHAT_RUNS = (
    "dashboard",
    "exec",
    "logs",
    "port-forward",
    "rerun",
    "resume",
    "retry",
    "suspend",
    "tree",
)
# Bash puts a word on the line as it is, so one that would need quoting isn't offered.
_PLAIN = re.compile(r"[\w.,=/@+-]+", re.ASCII)


def candidates(at: Position | None) -> dict[str, str]:
    """Return each word with its help text."""
    if at is None:
        return {}
    if not at.option and at.typed.startswith("-"):
        found = {flag: p.help or "" for flag, p in at.options.items() if not p.hidden}
    elif not at.option and isinstance(at.command, TyperGroup):
        names = at.command.list_commands(at.context)
        commands = {name: at.command.get_command(at.context, name) for name in names}
        found = {n: c.get_short_help_str(70) for n, c in commands.items() if c and not c.hidden}
    elif not (parameter := at.option or at.argument):
        return {}
    elif _PATH.fullmatch(parameter.metavar or parameter.display_type(at.context)):
        return {_FILES: ""}
    else:
        found = dict.fromkeys(_values(at, parameter), "")
    return {
        at.lead + word: one_line(text)
        for word, text in sorted(found.items())
        if word.startswith(at.typed) and _PLAIN.fullmatch(word)
    }


def _values(at: Position, parameter: TyperOption | TyperArgument) -> Iterable[str]:
    if choices := parameter.shell_complete(at.context, ""):
        return [choice.value for choice in choices]
    match at.path, parameter.name:
        case _, "words":
            return _objects(at)
        case ["exec" | "port-forward"], "job":
            return _objects(at)
        case ["exec" | "port-forward"], "pod" | "task" as part if at.arguments:
            return lookups.ask(at, lambda hub: _of_pods(hub, at.arguments[0], part))
        case _, "namespace":
            return ["default", *lookups.ask(at, lookups.namespaces)]
        case (["cluster", _], "name") | (["get"], "cluster"):
            return _names(at, "cluster")
        case ["token", "revoke"], "name":
            return lookups.ask(at, lambda hub: (token.name for token in hub.tokens()))
        case ["logs"], "child" | "step" as part if at.arguments:
            return lookups.ask(at, lambda hub: lookups.parts(hub, at.arguments[:2], part))
        case ["create"], "what" if len(at.arguments) < 2:
            second = ["generic"] * (at.arguments == ["secret"])
            return second if at.arguments else ["configmap", "namespace", "secret"]
    return _FIXED_VALUES.get((" ".join(at.path), parameter.name or ""), ())


def _of_pods(hub: "Client", job: str, part: str) -> list[str]:
    pods = hub.pods(job if "/" in job else hub.resolve(job)).items
    return [pod.name if part == "pod" else pod.task for pod in pods]


def _names(at: Position, kind: str) -> list[str]:
    if at.path == ["get"] and kind == "gpus":
        return lookups.ask(at, lambda hub: (count.type for count in hub.gpus()))
    if at.path == ["get"] and kind == "nodes":
        cluster = at.values.get("cluster") or ""
        return lookups.ask(at, lambda hub: (node.name for node in hub.nodes(cluster=cluster)))
    if listed_only(kind) == "pods":
        return lookups.ask(at, lambda hub: (pod.name for pod in hub.pods().items))
    return lookups.ask(at, lambda hub: (item.name for item in hub.list(kind)))


def _objects(at: Position) -> list[str]:
    kind, slash, _ = at.typed.partition("/")
    if slash:
        found = [f"{kind}/{name}" for name in _names(at, kind)]
    elif not at.arguments:
        earlier, comma, _ = at.typed.rpartition(",")
        kinds = [earlier + comma + word for word in _kinds(at)]
        # After `get`, a kind is nearly always meant, and it needs no call to the hub.
        if comma or (at.path == ["get"] and any(word.startswith(at.typed) for word in kinds)):
            return kinds
        jobs = _jobs(at)
        return jobs if jobs and not at.typed else [*jobs, *kinds]
    elif "/" in at.arguments[0]:
        return [f"{word}/" for word in _kinds(at)]
    else:
        first = at.arguments[0]
        names = _names(at, first)
        if not (names or means_kind(first) or listed_only(first)):
            is_job = lookups.ask(at, lambda hub: [hub.resolve(first)])
            return [name for name in _jobs(at) if name not in at.arguments] if is_job else []
        return [name for name in names if name not in at.arguments[1:]]
    return [word for word in found if word not in at.arguments]


def _jobs(at: Position) -> list[str]:
    """A name that is also a kind's word can't stand alone."""
    names = lookups.ask(at, lambda hub: hub.job_names(at.typed))
    return [name for name in names if not (means_kind(name) or listed_only(name))]


def _kinds(at: Position) -> list[str]:
    command = at.path[0]
    kinds = [kind for kind in KINDS if kind.runs or command not in _FOR_WHAT_RUNS]
    words = [kind.key for kind in kinds] + ["all", *LISTED_ONLY] * (command == "get")
    short = [name for kind in kinds for name in kind.short_names]
    typed = at.typed.rpartition(",")[2]
    # The hub is asked only when no built-in word fits, which keeps the usual case quick.
    for group in (words, short):
        if any(word.startswith(typed) for word in group):
            return group
    return lookups.ask(at, lookups.defined_kinds)
