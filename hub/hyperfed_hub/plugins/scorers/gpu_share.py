"""Prefers the clusters where a job that takes parts of GPUs is charged least.

That spares whole GPUs, and a queue that can pay for the job anywhere can pay for it there.
"""

from hyperfed.kinds.podsets import PodSet, PodShape, total_charge
from hyperfed.sharing.cards import GPU
from hyperfed_hub.plugins.interface import Candidate, ChildInfo, Score, Scorer
from hyperfed_hub.plugins.shared_gpus.demand import WHOLE_GPUS, Demand, demands
from hyperfed_hub.plugins.shared_gpus.supply import terms_in

Parts = tuple[tuple[Demand, PodShape], ...]


class SmallestGpuShare(Scorer[Parts]):
    def key(self, child: ChildInfo) -> Parts | None:
        partial = {task: d for task, d in demands(child.template) if d is not WHOLE_GPUS}
        if not partial:
            return None
        shapes = {name: PodShape(shape.requests) for name, _, shape in child.template.pod_sets()}
        return tuple({(demand, shapes[task]): None for task, demand in partial.items()})

    def score(self, key: Parts, candidate: Candidate) -> Score:
        pod_sets = [
            PodSet("", 1, terms.applied_to(shape, None))
            for demand, shape in key
            if not isinstance(terms := terms_in(candidate.cluster, demand), str)
        ]
        return (total_charge(pod_sets)[GPU],)
