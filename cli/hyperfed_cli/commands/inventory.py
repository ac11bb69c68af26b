"""Implements `get gpus` and `get nodes`, which list what members have."""

from collections.abc import Sequence
from contextlib import closing
from itertools import islice
from typing import TYPE_CHECKING

from hyperfed.errors import NotFoundError
from hyperfed.gpu_types import unknown_types
from hyperfed_cli.output import complain, dump, say, table
from hyperfed_cli.printers.inventory import gpu_rows, node_rows

if TYPE_CHECKING:
    from hyperfed import Client


def get_gpus(hub: "Client", words: Sequence[str], cluster: str, form: str) -> None:
    wanted = [name for word in words for name in word.split(",") if name]
    counts = hub.gpus(*wanted, cluster=cluster)
    if unknown_types(wanted, {count.type for count in counts}):
        existing = {count.type for count in hub.gpus() if count.type}
        if unknown := unknown_types(wanted, existing):
            raise NotFoundError(unknown)
    if form in ("json", "yaml"):
        dump({"items": [count.model_dump(by_alias=True) for count in counts]}, form)
    elif not counts:
        complain("No GPUs found.")
    elif form == "name":
        say("\n".join({count.type or count.resource: None for count in counts}))
    else:
        say(table(gpu_rows(counts, wide=bool(form))))


def get_nodes(
    hub: "Client", names: Sequence[str], cluster: str, selector: str, limit: int, form: str
) -> None:
    with closing(hub.nodes(*names, cluster=cluster, selector=selector)) as every:
        nodes = list(islice(every, limit or None))
        truncated = next(every, None) is not None
    if not truncated and (missing := set(names) - {node.name for node in nodes}):
        raise NotFoundError(f"there is no node {min(missing)} in {cluster or 'any cluster'}")
    if form in ("json", "yaml"):
        items = [node.model_dump(by_alias=True) for node in nodes]
        dump({"items": items, "truncated": truncated}, form)
    elif not nodes:
        complain("No nodes found.")
    elif form == "name":
        say("\n".join(f"{node.cluster}/{node.name}" for node in nodes))
    else:
        say(table(node_rows(nodes, wide=bool(form))))
    if truncated:
        complain(f"warning: these are the first {limit:,} nodes; use --cluster, -l or --limit 0")
