"""Defines the columns of `get gpus` and `get nodes`."""

from collections.abc import Iterator, Sequence

from hyperfed.resources import GpuCount, MemberNode
from hyperfed_cli.printers.tables import labels

Rows = Iterator[Sequence[object]]


def gpu_rows(counts: Sequence[GpuCount], *, wide: bool) -> Rows:
    more = ["AUTOSCALABLE", "RESOURCE"] * wide
    yield "TYPE", "CLUSTER", "TOTAL", "FREE", "USED", "UNHEALTHY", "LARGEST-GANG", *more
    for count in counts:
        gang = count.largest_gang
        yield (
            count.type or f"({count.resource})",
            count.cluster,
            count.total,
            count.free,
            count.used,
            count.unhealthy,
            f"{gang.nodes}x{gang.gpus / gang.nodes:g}" if gang.nodes else "0",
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
