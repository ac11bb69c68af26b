"""Defines a size: one way to divide a job's total of GPUs into equal pods.

A job with the annotation `gpus` names only totals. With a size it is an ordinary workload.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from hyperfed.gpu_types import ANY_TYPE
from hyperfed.manifests.parsing.limits import MAX_PODS
from hyperfed.manifests.validation.annotations import GpuTotal
from hyperfed.sharing.cards import GPU

USUAL_NODE_GPUS = 8
_MARK = re.compile(r"([A-Z0-9-]{0,63}):([0-9]{1,6}):([0-9]{1,6}):([\w./-]{0,320})", re.ASCII)
_AMD_TYPE = re.compile(r"(AMD-)?(INSTINCT-)?MI\d")


class Size(NamedTuple):
    gpu_type: str
    """As in `gpu-types`. Empty if the pods aren't held to a type."""
    gpus: int
    per_pod: int
    resource: str
    """Empty if there are no GPUs."""

    @property
    def pods(self) -> int:
        return self.gpus // self.per_pod if self.per_pod else 1

    @property
    def total(self) -> GpuTotal:
        """The alternative that it is for."""
        return GpuTotal("" if self.gpu_type == ANY_TYPE else self.gpu_type, self.gpus)

    @property
    def mark(self) -> str:
        return ":".join(map(str, self))


@lru_cache(maxsize=1024)
def read_size(mark: str) -> Size | None:
    """Return None unless the text is a size's mark. It may come from a member's object."""
    if not (match := _MARK.fullmatch(mark)):
        return None
    size = Size(match[1], int(match[2]), int(match[3]), match[4])
    whole = size.pods > 0 and size.pods * size.per_pod == size.gpus <= MAX_PODS
    return size if whole and bool(size.gpus) == bool(size.resource) else None


@lru_cache(maxsize=1024)
def pod_sizes(gpus: int, node_gpus: int) -> tuple[int, ...]:
    """Return the GPUs that each pod may have on nodes of that size, the most first.

    Smaller pods fit between other jobs, but send more of their traffic over the network. So they
    go down to half of the largest and not to single GPUs, and what fits on one node stays whole.
    """
    if gpus <= node_gpus:
        return (gpus,)
    largest, *smaller = (each for each in range(node_gpus, 0, -1) if gpus % each == 0)
    return largest, *(each for each in smaller if each > 1 and 2 * each >= largest)


def size_of(total: GpuTotal, per_pod: int, resource: str, *, typed_nodes: bool = True) -> Size:
    """Several pods of a bare count get any one type, unless their nodes have none."""
    any_type = ANY_TYPE if typed_nodes and per_pod < total.gpus else ""
    return Size(total.gpu_type or any_type, total.gpus, per_pod, resource if total.gpus else "")


def usual_size(total: GpuTotal, *, distributed: bool) -> Size:
    """Return the size that stands for a total where no nodes are known."""
    per_pod = pod_sizes(total.gpus, USUAL_NODE_GPUS)[0] if distributed else total.gpus
    return size_of(total, per_pod, "amd.com/gpu" if _AMD_TYPE.match(total.gpu_type) else GPU)
