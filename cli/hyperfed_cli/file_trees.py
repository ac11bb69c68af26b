"""Builds the trees of the workloads in manifest files, for `tree -f`."""

from collections.abc import Sequence
from pathlib import Path

from hyperfed.errors import HyperfedError, InvalidError, Problem
from hyperfed.flows.review import templates_among
from hyperfed.jsontypes import Json
from hyperfed.kinds.trainjob.resolving import among_runtimes
from hyperfed.kinds.trainjob.runtimes import RUNTIME_KINDS
from hyperfed.manifests.defined import definition_for
from hyperfed.manifests.validation.annotations import read_options
from hyperfed.registry import DEFINITIONS, JOBFLOW, TRAINJOB, kind_of
from hyperfed.trees import Node, build_tree, read_definition
from hyperfed.trees.flows import flow_tree
from hyperfed_cli.options import hub_definitions, load
from hyperfed_cli.output import complain

_HUB_SECONDS = 3


def trees_in(files: Sequence[str], namespace: str | None, config: Path | None = None) -> list[Node]:
    """Return the trees. The last matching definition in the files wins, even over a built-in."""
    stored: list[Json] = []

    def ask_hub() -> list[Json]:
        try:
            stored.extend(hub_definitions(config, timeout=_HUB_SECONDS))
        except HyperfedError as error:
            complain(f"warning: going on without the hub's definitions: {error}")
        return stored

    loaded = load(files, namespace, hub=ask_hub, skip_unheld=True, for_tree=True)
    definitions = [read_definition(obj) for obj in loaded.objects if kind_of(obj) in DEFINITIONS]
    roots: list[Node] = []
    faults: list[Problem] = []
    runtimes = [obj for obj in loaded.objects if obj["kind"] in RUNTIME_KINDS]
    templates = templates_among(loaded.objects)
    for document in loaded.documents:
        if kind_of(obj := document.object) is JOBFLOW:
            roots.append(flow_tree(obj, templates))
        if not kind_of(obj).workload:
            continue
        definition = next((item for item in reversed(definitions) if item.describes(obj)), None)
        if not definition and kind_of(obj).defined and (found := definition_for(obj, stored)):
            definition = read_definition(found)
        if not definition and kind_of(obj) is TRAINJOB:
            obj = among_runtimes(obj, runtimes)
        try:
            roots.append(root := build_tree(obj | {"status": document.status}, definition))
            if array := read_options(obj["metadata"].get("annotations")).array:
                each = f"one task of an array of {len(array.indexes)}"
                root.note = "; ".join(filter(None, (each, root.note)))
        except InvalidError as error:
            faults += map(document.locate, error.problems)
    if faults:
        raise InvalidError(faults)
    return roots
