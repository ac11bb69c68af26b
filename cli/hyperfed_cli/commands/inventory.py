"""Implements `get gpus`, `get nodes` and `get strays`, which list what members have."""

from collections.abc import Sequence
from contextlib import closing
from itertools import islice
from typing import TYPE_CHECKING

from hyperfed.errors import NotFoundError
from hyperfed.gpu_types import unknown_types
from hyperfed_cli.output import complain
from hyperfed_cli.printers.inventory import GPUS, NODES, STRAYS
from hyperfed_cli.printers.views import View

if TYPE_CHECKING:
    from hyperfed import Client


def get_gpus(hub: "Client", words: Sequence[str], cluster: str, view: View) -> None:
    wanted = [name for word in words for name in word.split(",") if name]
    counts = hub.gpus(*wanted, cluster=cluster)
    if unknown_types(wanted, {count.type for count in counts}):
        existing = {count.type for count in hub.gpus() if count.type}
        if unknown := unknown_types(wanted, existing):
            raise NotFoundError(unknown)
    view.show(GPUS, counts, nothing="No GPUs found.", envelope={})


def get_nodes(
    hub: "Client", names: Sequence[str], cluster: str, selector: str, limit: int, view: View
) -> None:
    with closing(hub.nodes(*names, cluster=cluster, selector=selector)) as every:
        nodes = list(islice(every, limit or None))
        truncated = next(every, None) is not None
    if not truncated and (missing := set(names) - {node.name for node in nodes}):
        raise NotFoundError(f"there is no node {min(missing)} in {cluster or 'any cluster'}")
    view.show(NODES, nodes, nothing="No nodes found.", envelope={"truncated": truncated})
    if truncated:
        complain(f"warning: these are the first {limit:,} nodes; use --cluster, -l or --limit 0")


def get_strays(hub: "Client", view: View) -> None:
    view.show(STRAYS, hub.strays(), nothing="No strays found.", envelope={})
