"""Prints whatever `get` lists, in the format and the order that its options ask for."""

import pathlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

import typer

from hyperfed.errors import InvalidError
from hyperfed.jsontypes import Json
from hyperfed_cli.field_selectors import OBJECT_FIELDS, field_matcher
from hyperfed_cli.jsonpath import Path, Template
from hyperfed_cli.output import complain, dump, say, say_verbatim, table
from hyperfed_cli.printers.values import as_cell, as_json, as_text, sort_key

T = TypeVar("T")
Row = dict[str, object]
_LIST: Json = {"apiVersion": "v1", "kind": "List"}
_PLAIN = ("json", "yaml", "wide", "name")
_WITH_ARGUMENT = (
    "jsonpath",
    "jsonpath-as-json",
    "jsonpath-file",
    "custom-columns",
    "custom-columns-file",
)
FORMS = (*_PLAIN, *(f"{form}=" for form in _WITH_ARGUMENT))


@dataclass(frozen=True)
class Listing(Generic[T]):
    """Says how one sort of item is shown."""

    record: Callable[[T], Json]
    """The item as `-o json` shows it."""
    name: Callable[[T], str]
    """The item as `-o name` shows it."""
    row: Callable[[T, bool], Row]
    """The item's cells by their headings. The flag asks for those of `-o wide` too."""
    fields: Sequence[str] = OBJECT_FIELDS
    """What `--field-selector` may name."""
    shares_names: bool = False
    """Whether several items stand for one named thing, which `-o name` then prints once."""

    def queried(self, item: T) -> Json:
        """The record as paths see it. One without `metadata` gets it, as kubectl's users expect."""
        record = self.record(item)
        own = {key: record[key] for key in ("name", "namespace", "labels") if key in record}
        return record | {"metadata": own} if own and "metadata" not in record else record


@contextmanager
def _option(flag: str) -> Iterator[None]:
    try:
        yield
    except InvalidError as error:
        raise typer.BadParameter(str(error), param_hint=flag) from None


class View:
    """The options of `get` that choose, order and format. Faulty ones are refused at once."""

    def __init__(
        self,
        output: str = "",
        *,
        sort_by: str = "",
        field_selector: str = "",
        headers: bool = True,
        show_labels: bool = False,
        label_columns: Sequence[str] = (),
    ) -> None:
        with _option("--output"):
            self.form, argument = _form_and_argument(output)
            self._template = Template(argument) if self.form.startswith("jsonpath") else None
            self._columns = _columns(argument) if self.form == "custom-columns" else []
        with _option("--sort-by"):
            self._order = Path.relaxed(sort_by) if sort_by else None
        self.sort_by, self.headers, self._field_selector = sort_by, headers, field_selector
        self._show_labels = show_labels
        self._label_columns = [key for text in label_columns for key in text.split(",") if key]
        if (show_labels or label_columns) and self.form not in ("", "wide"):
            raise typer.BadParameter(f"--show-labels and -L don't go with -o {self.form}")

    @property
    def tabular(self) -> bool:
        return self.form in ("", "wide", "custom-columns")

    def matcher(self, listing: Listing[T]) -> Callable[[T], bool]:
        matches = field_matcher(self._field_selector, listing.fields)
        return lambda item: not self._field_selector or matches(listing.queried(item))

    def show(
        self,
        listing: Listing[T],
        items: Iterable[T],
        *,
        nothing: str,
        single: bool = False,
        envelope: Json = _LIST,
    ) -> None:
        """Print the items, or the message `nothing`.

        `single` says that one was asked for by name, so that JSON has no list around it.
        `envelope` has the fields of that list beside its `items`.
        """
        chosen = self._sorted(listing, list(filter(self.matcher(listing), items)))
        if not self.tabular and self.form != "name":
            records = list(map(listing.queried if self._template else listing.record, chosen))
            self._print(records[0] if single and records else envelope | {"items": records})
        elif not chosen:
            complain(nothing)
        elif self.form == "name":
            names = list(map(listing.name, chosen))
            say("\n".join(dict.fromkeys(names) if listing.shares_names else names))
        else:
            tables: dict[tuple[str, ...], list[Sequence[object]]] = {}
            for headings, cells in (self.cells(listing, item) for item in chosen):
                tables.setdefault(headings, [headings] * self.headers).append(cells)
            say(("\n\n" if self.headers else "\n").join(map(table, tables.values())))

    def show_change(self, listing: Listing[T], item: T) -> None:
        """Print one item of a watch, in a form that isn't tabular."""
        if self.form == "name":
            say(listing.name(item))
        else:
            print("---\n" * (self.form == "yaml"), end="")
            self._print(listing.queried(item) if self._template else listing.record(item))

    def cells(self, listing: Listing[T], item: T) -> tuple[tuple[str, ...], list[object]]:
        """Return the headings and the cells of the item's row. Headings may repeat."""
        pairs: list[tuple[str, object]]
        if self._columns:
            record = listing.queried(item)
            pairs = [(heading, as_cell(path.find(record))) for heading, path in self._columns]
        else:
            pairs = list(listing.row(item, self.form == "wide").items())
        if self._show_labels or self._label_columns:
            own = listing.queried(item).get("metadata", {}).get("labels", {})
            added = [(k.rpartition("/")[2].upper(), own.get(k, "")) for k in self._label_columns]
            if self._show_labels:
                pairs = [pair for pair in pairs if pair[0] != "LABELS"]
                added.append(("LABELS", ",".join(map("=".join, sorted(own.items()))) or "<none>"))
            # A message is long and has spaces, so it stays last.
            at = len(pairs) - (pairs[-1][0] == "MESSAGE")
            pairs[at:at] = added
        return tuple(heading for heading, _ in pairs), [cell for _, cell in pairs]

    def _sorted(self, listing: Listing[T], items: list[T]) -> list[T]:
        if not (self._order and items):
            return items
        found = [self._order.find(listing.queried(item)) for item in items]
        if not any(found):
            complain(f"warning: nothing has the field {self.sort_by}; `-o yaml` shows the fields")
        order = sorted(range(len(items)), key=lambda position: sort_key(found[position]))
        return [items[position] for position in order]

    def _print(self, data: Json) -> None:
        if not self._template:
            return dump(data, self.form)
        texts: Iterable[str] = (
            as_json(values, 4) + "\n"
            if self.form == "jsonpath-as-json"
            else " ".join(map(as_text, values))
            for values in self._template.results(data)
        )
        return say_verbatim("".join(texts))


def _form_and_argument(output: str) -> tuple[str, str]:
    """Return the format, and its template or columns. Those in a file are read."""
    form, equals, argument = output.partition("=")
    if not output or (form in _PLAIN and not equals):
        return form, ""
    if form not in _WITH_ARGUMENT:
        raise InvalidError(f"there is no format {output[:40]}; use {', '.join(FORMS)}")
    if argument and form.endswith("-file"):
        form, argument = form.removesuffix("-file"), _read(argument)
        if form == "custom-columns":
            argument = _columns_in_file(argument)
    if not argument:
        example = "NAME:.metadata.name" if "columns" in form else "'{.metadata.name}'"
        raise InvalidError(f"write {form}={'FILE' if form.endswith('-file') else example}")
    return form, argument


def _read(name: str) -> str:
    return pathlib.Path(name).read_text("utf-8-sig", "replace")


def _columns_in_file(text: str) -> str:
    lines = [line.split() for line in text.splitlines() if line.strip()]
    if len(lines) != 2 or len(lines[0]) != len(lines[1]):
        raise InvalidError("the file needs a line of headings, and a line with a path for each")
    return ",".join(map(":".join, zip(*lines, strict=True)))


def _columns(text: str) -> list[tuple[str, Path]]:
    parts = [column.partition(":") for column in text.split(",")]
    if not all(colon for _, colon, _ in parts):
        raise InvalidError("write each column as HEADING:PATH, such as NAME:.metadata.name")
    return [(heading, Path.relaxed(path)) for heading, _, path in parts]
