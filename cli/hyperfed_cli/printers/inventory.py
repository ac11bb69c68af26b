"""Defines the columns of `get gpus`, `get nodes`, `get strays` and a cluster's network domains."""

from collections.abc import Iterator, Sequence

from hyperfed.resources import DomainContents, GpuCount, MemberNode, NetworkTier, Stray
from hyperfed_cli.printers.tables import labels
from hyperfed_cli.printers.views import Listing, Row

Rows = Iterator[Sequence[object]]


def _type(count: GpuCount) -> str:
    return count.type or f"({count.resource})"


def _gang(count: GpuCount) -> str:
    gang = count.largest_gang
    return f"{gang.nodes}x{gang.gpus / gang.nodes:g}" if gang.nodes else "0"


def _gpu_row(count: GpuCount, wide: bool) -> Row:
    row: Row = {
        "TYPE": _type(count),
        "CLUSTER": count.cluster,
        "TOTAL": count.total,
        "FREE": count.free,
        "USED": count.used,
        "UNHEALTHY": count.unhealthy,
        "LARGEST-GANG": _gang(count),
    }
    return row | {"AUTOSCALABLE": count.autoscalable, "RESOURCE": count.resource} if wide else row


def _node_row(node: MemberNode, wide: bool) -> Row:
    row: Row = {
        "CLUSTER": node.cluster,
        "NAME": node.name,
        "STATUS": node.status + ",SchedulingDisabled" * node.unschedulable,
        "GPU-TYPE": node.gpu_type or "-",
        "GPUS-FREE": node.free_gpus,
        "GPUS-TOTAL": node.gpus,
    }
    if wide:
        for name in ("cpu", "memory"):
            amount = node.resources.get(name)
            row[name.upper()] = f"{amount.free}/{amount.total}" if amount else "-"
        row |= {"TAINTS": ",".join(node.taints) or "-", "LABELS": labels(node.labels)}
    return row


def _stray_row(stray: Stray, wide: bool) -> Row:
    return {
        "CLUSTER": stray.cluster,
        "NAMESPACE": stray.namespace,
        "NAME": stray.name,
        "PHASE": stray.phase or "-",
        "ATTEMPT": stray.attempt,
    }


GPUS = Listing[GpuCount](
    record=lambda count: count.model_dump(by_alias=True),
    name=lambda count: count.type or count.resource,
    row=_gpu_row,
    fields=("type", "cluster", "resource"),
    shares_names=True,
)
NODES = Listing[MemberNode](
    record=lambda node: node.model_dump(by_alias=True),
    name=lambda node: f"{node.cluster}/{node.name}",
    row=_node_row,
    fields=("metadata.name", "cluster", "status", "unschedulable", "gpuType"),
)
STRAYS = Listing[Stray](
    record=lambda stray: stray.model_dump(by_alias=True),
    name=lambda stray: f"{stray.cluster}/{stray.namespace}/{stray.name}",
    row=_stray_row,
    fields=("metadata.name", "metadata.namespace", "cluster", "phase"),
)


def domain_rows(tier: NetworkTier) -> Rows:
    """A domain has a row for each type of GPU."""
    gpus = "GPU-TYPE", "TOTAL", "FREE", "USED", "UNHEALTHY", "LARGEST-GANG"
    yield "NAME", "PARENT", "USABLE-NODES", "FREE-CPU", "FREE-MEMORY", *gpus
    for domain in tier.domains:
        yield from _domain(domain.name, domain.parent, domain)
    if tier.outside:
        yield from _domain(f"(in no {tier.name})", "", tier.outside)


def _domain(name: str, parent: str, contents: DomainContents) -> Rows:
    nodes = f"{contents.nodes.ready}/{contents.nodes.total}"
    own = [name, parent or "-", nodes, *(contents.resources[r].free for r in ("cpu", "memory"))]
    for count in contents.gpus:
        yield *own, _type(count), count.total, count.free, count.used, count.unhealthy, _gang(count)
        own = [name, *[""] * (len(own) - 1)]
    if not contents.gpus:
        yield *own, *["-"] * 6
