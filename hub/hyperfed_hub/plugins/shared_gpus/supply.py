"""Works out the terms on which one cluster's nodes can meet a demand for GPUs."""

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from hyperfed import marks
from hyperfed.pods import HOSTNAME
from hyperfed.quantity import UNIT
from hyperfed.selectors import Requirement, Selector
from hyperfed.sharing import units
from hyperfed.sharing.cards import ALL_CORES, GPU, HAMI, Scheme, cards_in, scheme_of
from hyperfed.sharing.terms import NO_TERMS, Terms
from hyperfed.sharing.units import WHOLE, Unit, unit_of
from hyperfed_hub.cache.cluster_index import has_shared_gpus
from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.cache.node_table import ALL, NodeTable, members
from hyperfed_hub.model.reports import Node
from hyperfed_hub.plugins.shared_gpus.demand import WHOLE_GPUS, Demand

_TELLING_LABELS = (
    units.PRODUCT,
    units.STRATEGY,
    f"{GPU}.replicas",
    units.GKE_STRATEGY,
    units.GKE_PARTITION,
    "gpu",  # HAMi's chart runs its device plugin on the nodes that have it.
)
_MOST_HOSTS = 256
_ANSWERS_KEPT = 256


class _Sort(NamedTuple):
    """Nodes with the same labels and resources."""

    sample: Node
    nodes: int

    def unit(self, resource: str) -> Unit:
        return unit_of(resource, self.sample.labels, self.sample.allocatable)

    @property
    def scheme(self) -> Scheme | None:
        return scheme_of(self.sample.allocatable)


class _UnmetError(Exception):
    """The message is worded to follow the cluster's name."""


_ANSWERS: WeakKeyDictionary[NodeTable, dict[Demand, Terms | str]] = WeakKeyDictionary()


def terms_in(cluster: ClusterInfo, demand: Demand) -> Terms | str:
    """Returns the terms, or why the cluster can't meet the demand."""
    if demand == WHOLE_GPUS and not has_shared_gpus(cluster):
        return NO_TERMS
    answers = _ANSWERS.setdefault(cluster.table, {})
    if demand not in answers:
        if len(answers) >= _ANSWERS_KEPT:
            answers.clear()
        try:
            answers[demand] = _Supply(cluster, demand).terms()
        except _UnmetError as error:
            answers[demand] = str(error)
    return answers[demand]


class _Supply:
    def __init__(self, cluster: ClusterInfo, demand: Demand) -> None:
        self._cluster, self._demand, self._table = cluster, demand, cluster.table
        self._sorts = [_Sort(*each) for each in self._table.identical]
        rules = demand.rules
        self._selected = ALL
        if rules.selector or rules.terms or rules.gpu_types or rules.gpu_type:
            self._selected = cluster.ideal_capacity().table.eligible(rules)

    def _offering(self, resource: str) -> list[_Sort]:
        return [
            sort._replace(nodes=sort.nodes & self._selected)
            for sort in self._sorts
            if sort.nodes & self._selected and sort.sample.allocatable.get(resource)
        ]

    def terms(self) -> Terms:
        demand = self._demand
        terms = self._on_cards(demand.scheme) if demand.scheme else NO_TERMS
        for resource in demand.resources:
            own = self._plain() if resource == GPU else self._slices(resource)
            terms = (terms if terms.scheme else own)._replace(
                nodes=terms.nodes + own.nodes, shares=terms.shares + own.shares
            )
        return terms

    def _on_cards(self, scheme: Scheme) -> Terms:
        if any(sort.scheme is scheme for sort in self._sorts):
            has = (sort.sample.allocatable for sort in self._offering(scheme.cards))
            cards = (card for own in has for card in cards_in(scheme, own, own) if card.slots > 0)
            sizes = {(card.memory, card.slots) for card in cards}
            return Terms(scheme=scheme.name, cards=tuple(sorted(sizes)))
        if scheme.memory in self._table.column:
            # An older agent reports no cards, but a node's cores tell how many it has.
            totals = (sort.sample.allocatable for sort in self._offering(scheme.cores))
            sizes = {
                (max(own.get(scheme.memory, 0) * ALL_CORES // own[scheme.cores], 1), UNIT)
                for own in totals
            }
            return Terms(scheme=scheme.name, cards=tuple(sorted(sizes)), fit="nodes")
        if scheme is HAMI and self._cluster.shared_gpus.assumes_hami:
            return Terms(scheme=scheme.name, fit="assumed")
        raise _UnmetError(f"its agent reports no node whose GPUs {scheme.title} shares out")

    def _slices(self, resource: str) -> Terms:
        offering = self._offering(resource)
        if offering and not (usable := self._serving(resource, offering)):
            raise _UnmetError(f"shares {resource} by MPS, which gives a pod only one")
        if not offering:
            return Terms(shares=((resource, unit_of(resource, {}, {}).share),))
        return self._priced(resource, usable, offering)

    def _serving(self, resource: str, sorts: Sequence[_Sort]) -> list[_Sort]:
        several = self._demand.several
        return [sort for sort in sorts if not (several and sort.unit(resource).strategy == "mps")]

    def _priced(self, resource: str, usable: list[_Sort], offering: list[_Sort]) -> Terms:
        """The member's scheduler picks the node, so the charge is that of the largest unit."""
        share = max(sort.unit(resource).share for sort in usable)
        return Terms(self._only(usable, offering, "In"), ((resource, share),))

    def _plain(self) -> Terms:
        offering = self._offering(GPU)
        hami = [sort for sort in offering if sort.scheme is HAMI]
        others = [sort for sort in offering if sort.scheme is not HAMI]
        whole = [sort for sort in others if sort.unit(GPU) == WHOLE]
        shared = [sort for sort in others if sort.unit(GPU) != WHOLE]
        bypass = any(sort.scheme is HAMI for sort in self._sorts)
        if self._demand.accepts_shared and (usable := self._serving(GPU, shared)):
            return self._priced(GPU, usable, offering)._replace(bypass=bypass)
        if whole or not offering:
            return Terms(self._only(whole, offering, "NotIn"), bypass=bypass and bool(whole))
        if hami:
            return self._on_cards(HAMI)
        if self._demand.accepts_shared:
            raise _UnmetError(f"shares {GPU} by MPS, which gives a pod only one")
        how = ", ".join(sorted({str(sort.unit(GPU)) for sort in shared})[:3])
        raise _UnmetError(
            f"its {GPU} are parts of GPUs ({how}), which a job gets only with the annotation "
            f'{marks.SHARED_GPUS}: "true"'
        )

    def _only(self, wanted: list[_Sort], offering: list[_Sort], first: str) -> Selector:
        """Tells `wanted` from the rest, if possible by labels, which later nodes will have too."""
        kept = sum(sort.nodes for sort in wanted)
        if not (unwanted := [sort for sort in offering if not sort.nodes & kept]):
            return ()
        tries = (_naming, _excluding) if first == "In" else (_excluding, _naming)
        for attempt in tries:
            if selector := attempt(wanted, unwanted):
                return selector
        sides = {"In": kept, "NotIn": sum(sort.nodes for sort in unwanted)}
        for operator in sorted(sides, key=lambda name: name != first):
            nodes = sides[operator]
            if nodes.bit_count() <= _MOST_HOSTS and not nodes & self._table.promised:
                hosts = tuple(self._table.nodes[position].host for position in members(nodes))
                return (Requirement(HOSTNAME, operator, hosts),)
        raise _UnmetError(
            f"no label, such as {units.PRODUCT} or gpu, tells its shared GPUs from its whole ones"
        )


def _values(sorts: Sequence[_Sort], key: str) -> set[str | None]:
    return {sort.sample.labels.get(key) for sort in sorts}


def _naming(wanted: Sequence[_Sort], unwanted: Sequence[_Sort]) -> Selector:
    for key in _TELLING_LABELS:
        if not (values := _values(wanted, key)) & {None, *_values(unwanted, key)}:
            return (Requirement(key, "In", tuple(sorted(map(str, values)))),)
    return ()


def _excluding(wanted: Sequence[_Sort], unwanted: Sequence[_Sort]) -> Selector:
    found = []
    for key in _TELLING_LABELS:
        if values := _values(unwanted, key) - {None, *_values(wanted, key)}:
            found.append(Requirement(key, "NotIn", tuple(sorted(map(str, values)))))
            unwanted = [sort for sort in unwanted if sort.sample.labels.get(key) not in values]
    return () if unwanted else tuple(found)
