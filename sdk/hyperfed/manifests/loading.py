"""Loads manifests from files, mappings and typed models, and gives each fault its file and line."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from hyperfed.errors import InvalidError, Problem
from hyperfed.flows.review import review_flow, templates_among
from hyperfed.jsontypes import Json
from hyperfed.kinds.hyperjob.claimed_gpus import gpus_by_template, with_claimed_gpus
from hyperfed.kinds.services import ServiceIndex
from hyperfed.kinds.workload import read_workload
from hyperfed.manifests import bare_pods
from hyperfed.manifests.checking import check
from hyperfed.manifests.defined import definition_for, is_definition
from hyperfed.manifests.member_kinds import is_left_to_members
from hyperfed.manifests.parsing import tree
from hyperfed.manifests.parsing.limits import MAX_PROBLEMS
from hyperfed.manifests.parsing.plain import mapping_at
from hyperfed.manifests.parsing.sources import Contents, read_path
from hyperfed.manifests.parsing.tree import Entry, LinedList
from hyperfed.manifests.service_use import ServiceUse, hosts_named_by, may_make_service
from hyperfed.manifests.validation.fields import Manifest
from hyperfed.manifests.validation.report import TOO_MANY, show
from hyperfed.registry import JOBFLOW, SERVICE, is_foreign, kind_of

Source = str | os.PathLike[str] | Mapping[str, Any] | Manifest


@dataclass(frozen=True, slots=True)
class Document:
    """A checked object, and where it was written. `file` is empty for a mapping or a model."""

    object: Json = field(repr=False)
    file: str = ""
    _entry: Entry = field(default=Entry(None), repr=False, compare=False)

    @property
    def status(self) -> Json:
        """The status as it was written, unchecked. It is removed from `object`."""
        return mapping_at(self._entry.value, "status") if self._entry.value else {}

    def locate(self, problem: Problem) -> Problem:
        """Add the file and the line of the problem's path."""
        return _locate(problem, self.file, self._entry)


@dataclass(frozen=True, slots=True)
class Loaded:
    documents: list[Document]
    warnings: list[Problem]

    @property
    def objects(self) -> list[Json]:
        return [document.object for document in self.documents]


def load(
    sources: Iterable[Source | Contents],
    *,
    namespace: str | None = None,
    default_namespace: str = "",
    definitions: Sequence[Json] = (),
    skip_unheld: bool = False,
    for_tree: bool = False,
) -> Loaded:
    """Read and check every source. Raises InvalidError with the faults of all of them.

    A path names a file, a folder of manifests, or standard input as `-`. `namespace` fills in a
    missing namespace, and is a fault where an object names another. Without it,
    `default_namespace` fills in a missing one. Karta definitions among the sources add kinds, as
    do the checked ones in `definitions`. With `skip_unheld`, a document of any other kind is left
    out with a warning, unless nothing else remains. One that only a member's owner creates always
    is. A bare Pod becomes a workload of one pod.
    """
    inputs = read(sources)
    known = [*definitions, *_definitions_in(inputs)]
    home = namespace or default_namespace
    templates = gpus_by_template((entry.value for entry in _entries(inputs)), home)
    unheld: list[Problem] = []
    loaded = Loaded([], [])
    faults: list[Problem] = []
    files: list[str] = []
    seen: dict[tuple[str, str, str], Document] = {}
    for contents in inputs:
        files.append(contents.file)
        found = list(contents.faults)
        for entry in _entries([contents]):
            if len(faults) + len(found) > MAX_PROBLEMS:
                break
            value = with_claimed_gpus(entry.value, templates, home)
            value = value if namespace else _at_home(value, home)
            try:
                obj, warnings = _check(value, namespace, known, for_tree=for_tree)
            except InvalidError as error:
                problems = [_locate(p, contents.file, entry) for p in error.problems]
                # With a hint, the kind is probably a misspelt built-in one.
                skipped = skip_unheld and not problems[0].hint
                if not (_unheld(value, known) and (skipped or is_left_to_members(value))):
                    found += dict.fromkeys(problems)
                elif len(unheld) < MAX_PROBLEMS or not skip_unheld:
                    unheld += problems
                    loaded.warnings.append(_left_out(entry, contents.file))
                continue
            document = Document(obj, contents.file, entry)
            found += _repeats(document, seen)
            loaded.documents.append(document)
            loaded.warnings.extend(map(document.locate, warnings))
        faults += sorted(found, key=lambda problem: problem.line)
        if len(faults) > MAX_PROBLEMS:
            others = [fault for fault in faults if fault.message != TOO_MANY.message]
            raise InvalidError([*others[:MAX_PROBLEMS], TOO_MANY])
    faults += _review_flows(loaded)
    # If its definition is faulty, reporting an unknown kind would only hide the cause.
    if not loaded.documents and not faults:
        faults += unheld[:MAX_PROBLEMS]
    if not faults and not loaded.documents:
        faults.append(Problem("there is no object in the input", file=", ".join(files[:10])))
    if faults:
        raise InvalidError(faults)
    if not for_tree:
        loaded.warnings.extend(islice(_review_services(loaded), MAX_PROBLEMS))
    return loaded


def _at_home(value: Any, namespace: str) -> Any:
    """Return the object in that namespace, unless it names another or is malformed."""
    metadata = value.get("metadata") if isinstance(value, dict) else None
    if namespace and isinstance(metadata, dict) and metadata.get("namespace") in (None, ""):
        value = copy(value)
        value["metadata"] = metadata | {"namespace": namespace}
    return value


def _check(
    value: Any, namespace: str | None, definitions: Sequence[Json], *, for_tree: bool
) -> tuple[Json, list[Problem]]:
    is_pod = bare_pods.is_bare_pod(value)
    value = bare_pods.workload_of(value) if is_pod else value
    obj, warnings = check(value, namespace=namespace, definitions=definitions, for_tree=for_tree)
    return obj, [bare_pods.renaming(obj), *warnings] if is_pod else warnings


def _locate(problem: Problem, file: str, entry: Entry) -> Problem:
    is_pod = bare_pods.is_bare_pod(entry.value)
    return tree.locate(bare_pods.as_written(problem) if is_pod else problem, file, entry)


def _review_services(loaded: Loaded) -> Iterator[Problem]:
    """Yield warnings about the workloads and the Services among the documents."""
    named = [d for d in loaded.documents if "name" in d.object["metadata"]]
    services = [d.object for d in named if kind_of(d.object) is SERVICE]
    jobs = [d for d in loaded.documents if kind_of(d.object).workload]
    if not (services or (len(jobs) > 1 and any(may_make_service(d.object) for d in jobs))):
        return
    # One with a generateName can use a Service, though none can name it.
    objects = (d.object | {"metadata": {"name": ""} | d.object["metadata"]} for d in jobs)
    workloads = list(map(read_workload, objects))
    use = ServiceUse(ServiceIndex(services), lambda: (each for each in workloads if each.name))
    for document, workload in zip(jobs, workloads, strict=True):
        found = use.suggestion(workload, hosts_named_by(workload)), use.isolation(workload)
        yield from map(document.locate, filter(None, found))


def _review_flows(loaded: Loaded) -> list[Problem]:
    """Check each flow with the templates beside it. Adds the warnings, and returns the faults."""
    templates, faults = templates_among(loaded.objects), list[Problem]()
    for document in loaded.documents if templates else ():
        if kind_of(document.object) is JOBFLOW and len(faults) < MAX_PROBLEMS:
            errors, warnings = review_flow(document.object, templates)
            faults += map(document.locate, errors)
            loaded.warnings.extend(map(document.locate, warnings))
    return faults


def read(sources: Iterable[Source | Contents]) -> list[Contents]:
    """Read the sources without checking them.

    `load` takes the result, which matters because standard input can be read only once.
    """
    return list(_read(sources))


def lacks_definitions(inputs: Sequence[Contents]) -> bool:
    """Whether some document's kind is neither built in nor defined beside it."""
    own = _definitions_in(inputs)
    values = (entry.value for entry in _entries(inputs))
    return any(_unheld(value, own) and not bare_pods.is_bare_pod(value) for value in values)


def _entries(inputs: Sequence[Contents]) -> Iterator[Entry]:
    return (item for contents in inputs for entry in contents.entries for item in _objects(entry))


def _definitions_in(inputs: Sequence[Contents]) -> list[Json]:
    """Return the valid definitions, if a document needs any. `load` reports the faulty ones."""
    values = [entry.value for entry in _entries(inputs)]
    found = []
    for value in values if any(map(is_foreign, values)) else ():
        if is_definition(value):
            with suppress(InvalidError):
                found.append(check(value)[0])
    return found


def _unheld(value: Any, definitions: Sequence[Json]) -> bool:
    return is_foreign(value) and not definition_for(value, definitions)


def _left_out(entry: Entry, file: str) -> Problem:
    obj: Any = entry.value
    name = mapping_at(obj, "metadata").get("name")
    what = f"{show(obj['kind'])} of {show(obj['apiVersion'])}"
    message = f"hyperfed doesn't hold {what}, so {show(name) if name else 'it'} is left out"
    hint = "`apply` refuses it: create it in the members, or add a workload kind by a definition"
    if is_left_to_members(obj):
        hint = "if a job needs it, create it in the member clusters"
    return tree.locate(Problem(message, "kind", hint), file, entry)


def _read(sources: Iterable[Source | Contents]) -> Iterator[Contents]:
    # One source is iterable too, and would be taken letter by letter or key by key.
    lone = isinstance(sources, str | os.PathLike | Mapping | Manifest)
    for source in [sources] if lone else sources:
        if isinstance(source, str | os.PathLike):
            yield from read_path(source)
        elif isinstance(source, Contents):
            yield source
        elif isinstance(source, Manifest):
            yield Contents("", [Entry(source.to_dict())], [])
        else:
            yield Contents("", [Entry(dict(source) if isinstance(source, Mapping) else source)], [])


def _objects(document: Entry) -> Iterator[Entry]:
    """Yield the items of a List, or else the document itself."""
    value = document.value
    if not isinstance(value, dict) or "items" not in value:
        yield document
        return
    kind, items = value.get("kind"), value["items"] or []
    if not isinstance(kind, str) or not kind.endswith("List") or not isinstance(items, list):
        yield document
        return
    lines = items.lines if isinstance(items, LinedList) else [0] * len(items)
    for item, line in zip(items, lines, strict=True):
        # An API server leaves the type out of the items of a typed list, such as a JobList.
        if isinstance(item, dict) and kind != "List" and "kind" not in item:
            item = copy(item)
            item.update(apiVersion=value.get("apiVersion"), kind=kind.removesuffix("List"))
        yield Entry(item, line)


def _repeats(document: Document, seen: dict[tuple[str, str, str], Document]) -> list[Problem]:
    metadata, kind = document.object["metadata"], kind_of(document.object)
    if "name" not in metadata:
        return []
    first = seen.setdefault((kind.key, metadata.get("namespace", ""), metadata["name"]), document)
    if first is document:
        return []
    problem = Problem(f"{kind.key}/{metadata['name']} is given twice", "metadata.name")
    hint = f"first at {first.file}:{first.locate(problem).line}" if first.file else ""
    return [document.locate(replace(problem, hint=hint))]
