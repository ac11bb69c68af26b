"""Commands that add objects and replace none: `create` and `rerun`."""

import base64
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from hyperfed.errors import InvalidError
from hyperfed.jsontypes import Json
from hyperfed.registry import CONFIG_MAP, NAMESPACE, SECRET, find_kind, kind_of, means_kind
from hyperfed_cli.options import (
    ApplyForm,
    ClientDryRun,
    ConfigOption,
    DryRun,
    NamespaceOption,
    OptionalFiles,
    Output,
    connect,
    default_namespace,
    defaults,
    hub_definitions,
    load,
    one_target,
    warn_if_kind,
)
from hyperfed_cli.output import dump, say, showing_warnings

app = typer.Typer()

_USAGE = "give -f FILE, `namespace NAME`, `configmap NAME` or `secret generic NAME`"


@app.command()
def create(
    what: Annotated[
        list[str] | None,
        typer.Argument(help="namespace NAME, configmap NAME, or secret generic NAME."),
    ] = None,
    files: OptionalFiles = None,
    from_literal: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="An entry. Repeatable.")
    ] = None,
    from_file: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="An entry from [KEY=]FILE. Repeatable.")
    ] = None,
    namespace: NamespaceOption = None,
    dry_run: DryRun = False,
    client_dry_run: ClientDryRun = False,
    output: Output = None,
    config: ConfigOption = None,
) -> None:
    """Create objects, all or none, unless one exists already."""
    if bool(what) == bool(files):
        raise typer.BadParameter(_USAGE)
    data = _entries(from_literal or (), from_file or ())
    if data and files:
        raise typer.BadParameter("--from-literal and --from-file don't go with -f")
    if client_dry_run and files:
        return check_files(files, namespace, output, config)
    if client_dry_run:
        return _check_object(_object(what or (), data), namespace or defaults.namespace, output)
    home, stored = default_namespace(config, namespace), partial(hub_definitions, config)
    source = (
        load(files, namespace, default=home, hub=stored) if files else _object(what or (), data)
    )
    with connect(config, namespace) as hub, showing_warnings():
        made = hub.create(source, dry_run=dry_run)
    return _report([item.to_dict() for item in made], output, "created", dry_run)


def check_files(
    files: Sequence[str], namespace: str | None, output: ApplyForm | None, config: Path | None
) -> None:
    """Carry out `--dry-run=client`. The hub is asked only for a kind that isn't built in."""
    from hyperfed.manifests.objects.dependencies import HIDDEN

    home = default_namespace(config, namespace, offline=True)
    objects = load(files, namespace, default=home, hub=partial(hub_definitions, config)).objects
    for obj in objects:
        if kind_of(obj) is SECRET:
            obj["data"] = dict.fromkeys(obj.get("data", ()), HIDDEN)
    _report(objects, output, "is valid", True)


def _check_object(obj: Json, namespace: str | None, output: ApplyForm | None) -> None:
    """It is printed with the values from the command line, so that `apply -f -` can take it."""
    from hyperfed.manifests import check

    if namespace and kind_of(obj).namespaced:
        obj["metadata"]["namespace"] = namespace
    check(obj)
    _report([obj], output, "is valid", True)


def _report(objects: Sequence[Json], output: ApplyForm | None, effect: str, dry_run: bool) -> None:
    if output in (ApplyForm.JSON, ApplyForm.YAML):
        listing = {"apiVersion": "v1", "kind": "List", "items": objects}
        return dump(objects[0] if len(objects) == 1 else listing, output or "")
    for obj in objects:
        metadata = obj["metadata"]
        name = f"{kind_of(obj).key}/{metadata.get('name') or metadata['generateName']}"
        say(name if output else f"{name} {effect}{' (dry run)' * dry_run}")
    return None


def _entries(literals: Sequence[str], files: Sequence[str]) -> dict[str, bytes]:
    from hyperfed.manifests.parsing.limits import MAX_OBJECT_BYTES, OBJECT_TOO_LARGE

    pairs = []
    for text in literals:
        key, equals, value = text.partition("=")
        if not equals:
            raise typer.BadParameter("write KEY=VALUE", param_hint="--from-literal")
        pairs.append((key, value.encode(errors="surrogateescape")))
    for text in files:
        key, equals, name = text.partition("=")
        with (path := Path(name if equals else text)).open("rb") as file:
            content = file.read(MAX_OBJECT_BYTES + 1)
        if len(content) > MAX_OBJECT_BYTES:
            raise InvalidError(f"{path}: {OBJECT_TOO_LARGE}")
        pairs.append((key if equals else path.name, content))
    if len(entries := dict(pairs)) < len(pairs):
        raise typer.BadParameter("a key is given twice")
    return entries


def _object(words: Sequence[str], data: dict[str, bytes]) -> Json:
    kind, *rest = find_kind(words[0]) if means_kind(words[0]) else None, *words[1:]
    between = {NAMESPACE: [], CONFIG_MAP: [], SECRET: ["generic"]}
    if not (kind and rest) or between.get(kind) != rest[:-1]:
        raise typer.BadParameter(f"{_USAGE}; `hyperfed run` starts a job without a manifest")
    if data and kind is NAMESPACE:
        raise typer.BadParameter("a namespace has no entries")
    obj: Json = {"apiVersion": kind.api_version, "kind": kind.name, "metadata": {"name": rest[-1]}}
    for key, value in data.items():
        text = value.decode(errors="replace")
        if kind is CONFIG_MAP and text.encode() == value:
            obj.setdefault("data", {})[key] = text
        else:
            field = "data" if kind is SECRET else "binaryData"
            obj.setdefault(field, {})[key] = base64.b64encode(value).decode()
    return obj


@app.command()
def rerun(
    words: Annotated[
        list[str], typer.Argument(metavar="OBJECT", help="JOB, KIND NAME, or KIND/NAME")
    ],
    name: Annotated[
        str, typer.Option("--name", metavar="NAME", help="For the new job; JOB-run2 if not given.")
    ] = "",
    namespace: NamespaceOption = None,
    dry_run: DryRun = False,
    output: Output = None,
    config: ConfigOption = None,
) -> None:
    """Run an ended job, array or flow again, as a new one."""
    job = one_target(words, namespace, config)
    with connect(config, namespace) as hub, showing_warnings():
        made = hub.rerun(job.kind.key, job.name, new_name=name, dry_run=dry_run)
    warn_if_kind(made.type, made.name)
    _report([made.to_dict()], output, "created", dry_run)
