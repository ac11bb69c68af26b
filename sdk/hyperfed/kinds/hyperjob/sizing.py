"""Writes a size into the spec of a HyperJob's one group, for the annotation `gpus`."""

from hyperfed.admission import extended_toleration
from hyperfed.jsontypes import Json
from hyperfed.kinds.gpu_size import Size
from hyperfed.kinds.hyperjob.splitting import Split
from hyperfed.kinds.paths import with_entries, with_value
from hyperfed.kinds.vcjob import child
from hyperfed.manifests.validation.annotations import Options
from hyperfed.quantity import format_quantity

_POD = ("tasks", 0, "template", "spec")
_RESOURCES = (*_POD, "containers", 0, "resources")


def per_gpu(options: Options) -> dict[str, int]:
    """Return what a pod requests for each of its GPUs, in thousandths."""
    amounts = {"cpu": options.cpus_per_gpu, "memory": options.memory_per_gpu}
    return {name: amount for name, amount in amounts.items() if amount}


def sized_spec(spec: Json, size: Size, options: Options) -> Json:
    """Return the spec with the size's pods, whose first container has the GPUs."""
    requests = {
        name: format_quantity(amount * (size.per_pod or 1), name)
        for name, amount in per_gpu(options).items()
    }
    if size.per_pod:
        gpus = {size.resource: str(size.per_pod)}
        requests |= gpus
        spec = with_entries(spec, (*_RESOURCES, "limits"), gpus)
        # The user can't know the resource, and not every member's admission adds this.
        key, operator, _, effect = extended_toleration(size.resource)
        added = {"key": key, "operator": operator, "effect": effect}
        own = spec["tasks"][0]["template"]["spec"].get("tolerations", [])
        spec = with_value(spec, (*_POD, "tolerations"), own if added in own else [*own, added])
    if requests:
        spec = with_entries(spec, (*_RESOURCES, "requests"), requests)
    return child.share(spec, 0, size.pods, with_others=True)


def split_for(pods: int, resource: str, options: Options, *, distributed: bool) -> Split | None:
    """A job that may have several pods is split automatically, also in a size with one."""
    several = distributed and any(total.gpus > 1 for total in options.gpus)
    return Split("auto", resource, 0, pods) if several else None
