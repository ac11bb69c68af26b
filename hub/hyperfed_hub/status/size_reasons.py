"""Words why a job with the annotation `gpus` waits, with numbers for each of its alternatives."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from hyperfed.gpu_types import listed_types, unknown_types
from hyperfed.kinds.gpu_size import Size
from hyperfed.manifests.validation.annotations import GpuTotal
from hyperfed_hub.cache.gpu_type_index import gpu_types_in, node_sizes_in
from hyperfed_hub.model.text import counted
from hyperfed_hub.placement.request import GangRequest
from hyperfed_hub.placement.size_choice import by_total, nodes_for
from hyperfed_hub.plugins.interface import Reason
from hyperfed_hub.scheduler.snapshot import Snapshot

_ONE_POD = (
    "a command that isn't distributed gets one pod; for several, start it with torchrun, "
    "use `hyperfed run --distributed`, or give the HyperJob the plugin pytorch or env"
)


def _sizes(requests: Iterable[GangRequest]) -> list[Size]:
    return [size for each in requests if (size := each.workload.size)]


def _name(total: GpuTotal) -> str:
    return f"{total.gpus} {total.gpu_type}" if total.gpu_type else counted(total.gpus, "GPU")


def sized_lack(request: GangRequest, snapshot: Snapshot) -> str:
    """Say what each alternative needs, such as "16 H100 as 2 pods of 8 or 4 pods of 4"."""
    workload, nodes, parts = request.workload, node_sizes_in(snapshot.reported), []
    for own in by_total(request.each_size):
        sizes = _sizes(own)
        total = sizes[0].total
        pods = {f"{s.pods} pods of {s.per_pod}" if s.pods > 1 else "one pod": None for s in sizes}
        alike = " of one type" if not total.gpu_type and sizes[-1].pods > 1 else ""
        text = f"{_name(total)}{alike} as {' or '.join(pods)}"
        most = max((node.gpus for node in nodes_for(total, nodes)), default=0)
        if not workload.ranked and 0 < most < total.gpus:
            text += f" (no node has more than {most})"
        elif shortfall := snapshot.quota.shortfall(own[0].least):
            text += f" ({shortfall})"
        parts.append(text)
    text = f"needs {', or '.join(parts)}"
    if any(size.pods > 1 for size in _sizes(request.each_size)):
        if limit := workload.max_domains:
            text += f", within {counted(limit, 'cluster')} (maxDomains)"
        text += ", in one network" if workload.torch else ""
    wanted = {total.gpu_type: None for total in workload.options.gpus if total.gpu_type}
    unknown = unknown_types(wanted, gpu_types_in(snapshot.reported))
    return text + (unknown and f"; {unknown}")


def sized_hints(request: GangRequest, snapshot: Snapshot) -> Iterator[str]:
    workload, nodes = request.workload, node_sizes_in(snapshot.reported)
    largest = {
        total: max((node.gpus for node in nodes_for(total, nodes)), default=0)
        for total in workload.options.gpus
    }
    if not workload.ranked and any(0 < most < total.gpus for total, most in largest.items()):
        yield _ONE_POD
    unserved = any(total.gpus and not (total.gpu_type or most) for total, most in largest.items())
    if unserved and (others := {node.gpu_type for node in nodes} - {""}):
        yield f"a bare count takes only NVIDIA GPUs; name a type, of {listed_types(others)}"


def sized_reasons(
    request: GangRequest, reasons_of: Callable[[GangRequest], Iterable[Reason]]
) -> tuple[Reason, ...]:
    """Give each cluster's reason for each alternative, by the smallest pods that it would take."""
    by_cluster: defaultdict[str, dict[GpuTotal, Reason]] = defaultdict(dict)
    for own in by_total(request.sizes):
        total, best = _sizes(own)[0].total, dict[str, tuple[bool, bool]]()
        for each in own:
            usable = each.all_children[0].options
            for reason in reasons_of(each):
                name = reason.cluster
                worth = name in usable, not reason.never
                if name not in best or (name in usable and worth >= best[name]):
                    best[name], by_cluster[name][total] = worth, reason
    return tuple(_together(name, own) for name, own in sorted(by_cluster.items()))


def _together(cluster: str, reasons: dict[GpuTotal, Reason]) -> Reason:
    texts = {reason.message: None for reason in reasons.values()}
    if len(texts) > 1:
        texts = {f"for {_name(total)}: {each.message}": None for total, each in reasons.items()}
    return Reason(cluster, "; ".join(texts), all(reason.never for reason in reasons.values()))
