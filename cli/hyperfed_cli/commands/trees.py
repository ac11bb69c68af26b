"""Implements the `tree` command, and draws the tree."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated

import typer

from hyperfed.errors import NotFoundError
from hyperfed.quantity import UNIT, format_quantity, is_bytes, is_extended
from hyperfed_cli.commands.offline import Form
from hyperfed_cli.options import (
    AllNamespaces,
    ConfigOption,
    NamespaceOption,
    OptionalFiles,
    SelectorOption,
    Words,
    connect,
    each_named,
    targets,
)
from hyperfed_cli.output import aligned, complain, dump, duration, plain_output, say

if TYPE_CHECKING:
    from hyperfed.trees import Node, Totals

app = typer.Typer()

_UNICODE = ("├─ ", "└─ ", "│  ")
_ASCII = ("|- ", "`- ", "|  ")


@app.command()
def tree(
    words: Words = None,
    files: OptionalFiles = None,
    pods: Annotated[bool, typer.Option("--pods", help="Also list live pods and nodes.")] = False,
    namespace: NamespaceOption = None,
    everywhere: AllNamespaces = False,
    selector: SelectorOption = "",
    output: Annotated[Form | None, typer.Option("--output", "-o")] = None,
    config: ConfigOption = None,
) -> None:
    """Show the parts of a workload or a flow, from a file or live."""
    if files and not words:
        from hyperfed_cli.file_trees import trees_in

        if pods:
            raise typer.BadParameter("a file has no pods; give KIND NAME", param_hint="--pods")
        if selector or everywhere:
            raise typer.BadParameter("-l and -A go with a kind, not with -f")
        roots = trees_in(files, namespace, config)
    else:
        wanted = targets(words, files, namespace, config)
        with connect(config, namespace) as hub:
            every = not wanted[0].name
            named = each_named(hub, wanted, selector, every=every, everywhere=everywhere)
            roots = []
            for kind, name, home in named:
                # One that was only listed may have been deleted since.
                with suppress(*[NotFoundError] if every else []):
                    roots.append(hub.tree(kind.key, name, namespace=home, pods=pods))
    if not roots and not output:
        complain("There is no job among these objects." if files else "No workloads found.")
    show_trees(roots, output)


def show_trees(roots: Sequence["Node"], form: str | None = None) -> None:
    """Print the trees. `form` is json, yaml, or None for a drawing."""
    if form:
        dump({"workloads": [root.to_json() for root in roots]}, form)
    elif roots:
        say("\n\n".join(tree_text(root, plain=plain_output()) for root in roots))


def tree_text(root: "Node", *, plain: bool = False) -> str:
    """Return a table with the tree as its first column. Empty columns are left out."""
    names = {name for node in root.walk() for name in (*node.totals.min, *(node.totals.max or ()))}
    resources = sorted(names, key=lambda name: (not is_extended(name), name))
    if root.totals.unknown and not resources:
        resources = ["resources"]
    rows = list(_rows(root, "", "", resources, _ASCII if plain else _UNICODE))
    titles = ["NAME", "KIND", "PODS", "READY", *resources, "STATUS", "CLUSTER", "NODE"]
    titles += ["DURATION", "RETRIES", "AFTER", "NOTE"]
    used = [title for title in titles if any(row.get(title) for row in rows)]
    cells = [[title.upper() for title in used]]
    cells += ([row.get(title, "") for title in used] for row in rows)
    return aligned(cells)


def _rows(
    node: "Node", lead: str, indent: str, resources: Sequence[str], strokes: Sequence[str]
) -> Iterator[dict[str, str]]:
    pods, scale = node.totals.pods, node.scale
    copies = f" x{_span(scale.minimum, scale.maximum)}" if scale and scale != (1, 1, 1) else ""
    now = "" if pods.minimum == pods.maximum == pods.now else f" ({pods.now})"
    yield {name: _amount(node.totals, name) for name in resources} | {
        "NAME": lead + node.name + copies,
        "KIND": node.kind,
        "PODS": _span(pods.minimum, pods.maximum) + now,
        "READY": "" if node.ready is None else f"{node.ready}/{pods.now}",
        "STATUS": ",".join(node.status),
        "CLUSTER": node.cluster,
        "DURATION": "" if node.duration_seconds is None else duration(node.duration_seconds),
        "RETRIES": "" if node.retries is None else str(node.retries),
        "AFTER": node.after,
        "NOTE": node.note,
    }
    branch, last, trunk = strokes
    left = len(node.pod_list or ()) + len(node.children)
    for pod in node.pod_list or ():
        left -= 1
        yield {
            "NAME": indent + (branch if left else last) + pod.name,
            "KIND": "Pod",
            "READY": f"{int(pod.ready)}/1",
            "STATUS": pod.phase,
            "CLUSTER": pod.cluster,
            "NODE": pod.node,
            "NOTE": pod.reason,
        }
    for child in node.children:
        left -= 1
        stroke, below = (branch, trunk) if left else (last, "   ")
        yield from _rows(child, indent + stroke, indent + below, resources, strokes)


def _span(least: object, most: object) -> str:
    return f"{least}+" if most is None else str(least) if least == most else f"{least}..{most}"


def _quantity(amount: int, resource: str) -> str:
    if not is_bytes(resource):
        return str(Decimal(amount) / UNIT)
    # Whichever is shorter, so that 2G stays 2G.
    sizes = ((UNIT * 1000 ** (power + 1), suffix) for power, suffix in enumerate("kMGTPE"))
    decimal = (f"{amount // size}{suffix}" for size, suffix in sizes if not amount % size)
    return min([format_quantity(amount, resource), *decimal], key=len)


def _amount(totals: "Totals", resource: str) -> str:
    least = totals.min.get(resource, 0)
    if totals.unknown:
        return f"{_quantity(least, resource)}+?" if least else "?"
    most = None if totals.max is None else totals.max.get(resource, 0)
    if not most and (most == 0 or resource not in totals.min):
        return "-"
    return _span(_quantity(least, resource), most and _quantity(most, resource))
