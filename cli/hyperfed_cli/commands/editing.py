"""Commands that change a part of a stored object: `edit`, `patch`, `label` and `annotate`."""

from collections.abc import Sequence
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hyperfed.errors import InvalidError
from hyperfed.jsontypes import Json
from hyperfed_cli.options import (
    ApplyForm,
    ConfigOption,
    DryRun,
    Every,
    NamespaceOption,
    OptionalFiles,
    Output,
    Restart,
    SelectorOption,
    Target,
    Words,
    connect,
    each_named,
    key_edits,
    targets,
)
from hyperfed_cli.output import complain, dump, say, showing_warnings

if TYPE_CHECKING:
    from hyperfed.resources import Applied

app = typer.Typer()

WordsAndEdits = Annotated[
    list[str],
    typer.Argument(metavar="OBJECT KEY=VALUE|KEY-...", help="KEY- removes.", show_default=False),
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Also change keys that are set.")]


class PatchForm(StrEnum):
    STRATEGIC = "strategic"
    MERGE = "merge"
    JSON = "json"


def _named(wanted: Sequence[Target]) -> Sequence[Target]:
    if not all(target.name for target in wanted):
        raise typer.BadParameter(f"name the {wanted[0].kind.key} too")
    return wanted


def _report(result: "Applied", verb: str, output: ApplyForm | None, dry_run: bool = False) -> None:
    name = f"{result.resource.type.key}/{result.resource.name}"
    if output in (ApplyForm.JSON, ApplyForm.YAML):
        print("---\n" * (output is ApplyForm.YAML), end="")
        dump(result.resource.to_dict(), output or "")
    else:
        effect = " (no change)" * (result.effect == "unchanged") + " (dry run)" * dry_run
        say(name if output else f"{name} {verb}{effect}")


@app.command()
def edit(
    words: Words = None,
    files: OptionalFiles = None,
    namespace: NamespaceOption = None,
    restart: Restart = False,
    config: ConfigOption = None,
) -> None:
    """Edit an object in KUBE_EDITOR, EDITOR or vi."""
    from hyperfed.edits.differences import editable
    from hyperfed_cli.editor import edit_until_accepted
    from hyperfed_cli.terminal import exiting_cleanly

    wanted = _named(targets(words, files, namespace, config))
    with connect(config, namespace) as hub:
        for target in wanted:
            item = hub.get(target.kind.key, target.name, namespace=target.namespace)
            store = partial(hub.edit, item, restart=restart)
            with exiting_cleanly(), showing_warnings():
                result = edit_until_accepted(editable(item.to_dict()), store)
            if result:
                _report(result, "edited", None)
            else:
                complain(f"{target} wasn't changed.")


@app.command()
def patch(
    words: Words = None,
    files: OptionalFiles = None,
    text: Annotated[str, typer.Option("--patch", "-p", help="The patch, as JSON or YAML.")] = "",
    patch_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A file with the patch.")
    ] = None,
    form: Annotated[
        PatchForm, typer.Option("--type", help="merge replaces lists; json has operations.")
    ] = PatchForm.STRATEGIC,
    namespace: NamespaceOption = None,
    restart: Restart = False,
    dry_run: DryRun = False,
    output: Output = None,
    config: ConfigOption = None,
) -> None:
    """Change some fields of an object."""
    if bool(text) == bool(patch_file):
        raise typer.BadParameter("give either -p or --patch-file")
    changes = _read_patch(text, patch_file)
    wanted = _named(targets(words, files, namespace, config))
    with connect(config, namespace) as hub:
        for kind, name, home in wanted:
            with showing_warnings():
                result = hub.patch_detailed(
                    kind.key,
                    name,
                    namespace=home,
                    patch=changes,
                    type=form.value,
                    restart=restart,
                    dry_run=dry_run,
                )
            _report(result, "patched", output, dry_run)


def _read_patch(text: str, file: Path | None) -> Any:
    from hyperfed.manifests.parsing.sources import read_file, read_text

    _, entries, faults = read_file(file) if file else read_text(text, "--patch")
    if faults:
        raise InvalidError(faults)
    if len(entries) != 1:
        raise InvalidError("the patch must be one JSON or YAML document")
    return entries[0].value


@app.command()
def label(
    words: WordsAndEdits,
    files: OptionalFiles = None,
    namespace: NamespaceOption = None,
    selector: SelectorOption = "",
    every: Every = False,
    overwrite: Overwrite = False,
    config: ConfigOption = None,
) -> None:
    """Set or remove labels."""
    _mark("labels", words, files, namespace, selector, every, overwrite, config)


@app.command()
def annotate(
    words: WordsAndEdits,
    files: OptionalFiles = None,
    namespace: NamespaceOption = None,
    selector: SelectorOption = "",
    every: Every = False,
    overwrite: Overwrite = False,
    restart: Restart = False,
    config: ConfigOption = None,
) -> None:
    """Set or remove annotations."""
    _mark("annotations", words, files, namespace, selector, every, overwrite, config, restart)


def _mark(
    field: str,
    words: Sequence[str],
    files: Sequence[str] | None,
    namespace: str | None,
    selector: str,
    every: bool,
    overwrite: bool,
    config: Path | None,
    restart: bool = False,
) -> None:
    first = next((n for n, w in enumerate(words) if "=" in w or w.endswith("-")), len(words))
    if not (edits := key_edits(words[first:])):
        raise typer.BadParameter("add KEY=VALUE to set one, or KEY- to remove one")
    wanted = targets(words[:first], files, namespace, config)
    with connect(config, namespace) as hub:
        named = each_named(hub, wanted, selector, every=every)
        if not named:
            complain("Nothing matches.")
        # Every object is checked before any is changed.
        patches = []
        for target in named:
            item = hub.get(target.kind.key, target.name, namespace=target.namespace)
            metadata: Json = {field: edits}
            if not overwrite:
                _refuse_overwriting(target, getattr(item.metadata, field), edits)
                metadata["resourceVersion"] = item.metadata.resource_version
            patches.append((item, {"metadata": metadata}))
        for item, changes in patches:
            with showing_warnings():
                result = hub.patch_detailed(item, patch=changes, restart=restart)
            _report(result, "labelled" if field == "labels" else "annotated", None)


def _refuse_overwriting(target: Target, present: Json, edits: Json) -> None:
    for key, value in edits.items():
        if value is not None and present.get(key, value) != value:
            raise InvalidError(f"{target} has {key}={present[key]:.80}; --overwrite changes it")
