"""Defines the columns of `get gpus`, `get nodes` and a cluster's network domains."""

from collections.abc import Iterator, Sequence

from hyperfed.resources import DomainContents, GpuCount, MemberNode, NetworkTier
from hyperfed_cli.printers.tables import labels

Rows = Iterator[Sequence[object]]


def _type(count: GpuCount) -> str:
    return count.type or f"({count.resource})"


def _gang(count: GpuCount) -> str:
    gang = count.largest_gang
    return f"{gang.nodes}x{gang.gpus / gang.nodes:g}" if gang.nodes else "0"


def gpu_rows(counts: Sequence[GpuCount], *, wide: bool) -> Rows:
    more = ["AUTOSCALABLE", "RESOURCE"] * wide
    yield "TYPE", "CLUSTER", "TOTAL", "FREE", "USED", "UNHEALTHY", "LARGEST-GANG", *more
    for count in counts:
        yield (
            _type(count),
            count.cluster,
            count.total,
            count.free,
            count.used,
            count.unhealthy,
            _gang(count),
            *[count.autoscalable, count.resource] * wide,
        )


def node_rows(nodes: Sequence[MemberNode], *, wide: bool) -> Rows:
    more = ["CPU", "MEMORY", "TAINTS", "LABELS"] * wide
    yield "CLUSTER", "NAME", "STATUS", "GPU-TYPE", "GPUS-FREE", "GPUS-TOTAL", *more
    for node in nodes:
        status = node.status + ",SchedulingDisabled" * node.unschedulable
        row = [node.cluster, node.name, status, node.gpu_type or "-", node.free_gpus, node.gpus]
        if wide:
            amounts = map(node.resources.get, ("cpu", "memory"))
            row += [f"{amount.free}/{amount.total}" if amount else "-" for amount in amounts]
            row += [",".join(node.taints) or "-", labels(node.labels)]
        yield row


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
