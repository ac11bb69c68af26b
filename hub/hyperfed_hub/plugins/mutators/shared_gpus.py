"""Writes into a child's template the terms on which a cluster's shared GPUs serve it."""

from collections.abc import Iterator

from hyperfed.kinds.podsets import total_charge
from hyperfed.kinds.template import Template
from hyperfed.quantity import format_quantity
from hyperfed.sharing.cards import GPU, HAMI
from hyperfed.sharing.terms import NO_TERMS, Terms
from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.model.changelog import EventKind
from hyperfed_hub.plugins.interface import MutationError, Mutator
from hyperfed_hub.plugins.shared_gpus.demand import Demand, demands
from hyperfed_hub.plugins.shared_gpus.supply import terms_in
from hyperfed_hub.policy.catalog import Catalog

Demands = tuple[Demand, ...]
Answers = tuple[tuple[Demand, Terms | str], ...]

_TASKS_NAMED = 3


class UseSharedGpus(Mutator[Demands, Answers]):
    retry_on = frozenset({EventKind.SHARED_GPUS})

    def key(self, template: Template) -> Demands | None:
        return tuple({demand: None for _, demand in demands(template)}) or None

    def read(self, key: Demands, cluster: ClusterInfo, catalog: Catalog) -> Answers:
        answers = ((demand, terms_in(cluster, demand)) for demand in key)
        return tuple([answer for answer in answers if answer[1] != NO_TERMS])

    def mutate(self, template: Template, value: Answers) -> Template:
        if not value:
            return template
        answers, terms = dict(value), {}
        specs = {task for task, _, _ in template.job.pod_templates()}
        for task, demand in demands(template):
            own = answers.get(demand, NO_TERMS)
            if isinstance(own, str):
                raise MutationError(own)
            if task not in specs and (own.nodes or own.scheme):
                raise MutationError(
                    f"shares GPUs, and task {task} has no pod spec to hold to its own"
                )
            if own != NO_TERMS:
                terms[task] = own
        return template.with_gpu_terms(terms)


USE_SHARED_GPUS = UseSharedGpus()


def sharing_notes(template: Template) -> Iterator[str]:
    """Says what the child's GPUs cost, and who schedules them, where that isn't as usual."""
    terms = template.gpu_terms
    partial = [s for s in template.pod_sets() if s.pods and terms.get(s.name, NO_TERMS).partial]
    for pod_set in partial[:_TASKS_NAMED]:
        task, own = pod_set.name, terms[pod_set.name]
        if own.fit == "assumed":
            yield f"HAMi is assumed for task {task}, since the fleet file gives it to no node"
            continue
        charge = format_quantity(total_charge([pod_set._replace(pods=1)])[GPU])
        yield f"each pod of task {task} is charged {charge} {GPU}"
        if own.scheme == HAMI.name and template.pods > 1:
            yield f"HAMi's scheduler binds the pods of task {task} one by one, not as a gang"


def kept_off(template: Template) -> str:
    """Words, for a reason, which of the cluster's nodes the terms rule out."""
    if not (held := [terms for terms in template.gpu_terms.values() if terms.nodes]):
        return ""
    return f"; it keeps {'to' if held[0].shares else 'off'} the nodes whose GPUs are shared"
