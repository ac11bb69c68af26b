"""Defines the terms on which a child's pods get GPUs in a cluster that shares some.

The hub settles them when it places the child, and stores them in the annotation `marks.GPU_TERMS`.
So a child's charge and its nodes follow from its record, whatever the cluster reports later.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Literal, NamedTuple

import orjson

from hyperfed.jsontypes import Json
from hyperfed.kinds.podsets import PodShape
from hyperfed.quantity import UNIT
from hyperfed.selectors import Requirement, Selector
from hyperfed.sharing.cards import GPU, HAMI, SCHEMES, VGPU, Scheme
from hyperfed.sharing.requests import CardRequest, PodCards, card_request, pod_card_requests


class Terms(NamedTuple):
    """Those of one task. The names and defaults of the fields are stored."""

    nodes: Selector = ()
    """It keeps the pods off nodes whose units are something else than they are charged for."""
    shares: tuple[tuple[str, int], ...] = ()
    """The charge for one unit of each resource, in thousandths of a GPU."""
    scheme: str = ""
    """The name of the scheme that gives the pods their cards, if one does."""
    cards: tuple[tuple[int, int], ...] = ()
    """The MiB and the slots of each size of card that the pods may get."""
    fit: Literal["cards", "nodes", "assumed"] = "cards"
    """`nodes` if only nodes' totals are known, and `assumed` if a fleet file may just omit HAMi."""
    bypass: bool = False
    """The pods must get past HAMi's webhook, which would keep them to HAMi's nodes."""

    @property
    def partial(self) -> bool:
        """Whether the pods may be charged otherwise than by their requests."""
        return bool(self.shares or self.scheme)

    def card_request(self, request: CardRequest) -> CardRequest:
        """Volcano wants every requested resource on the node, and no node lists the percentage."""
        if self.scheme == VGPU.name and self.cards and 0 < request.percentage < 100:
            return request._replace(memory=request.memory_of(max(self.cards)[0]), percentage=0)
        return request

    def applied_to(self, shape: PodShape, spec: Json | None) -> PodShape:
        """`spec` is the pod's, if the manifest has it."""
        requests, surcharge = Counter(dict(shape.requests)), Counter[str]()
        for resource, share in self.shares:
            surcharge[GPU] += requests[resource] // UNIT * (share - UNIT * (resource == GPU))
        cards = None
        if scheme := SCHEMES.get(self.scheme):
            each = pod_card_requests(scheme, spec) if spec else (card_request(scheme, requests),)
            cards = PodCards(scheme, tuple(map(self.card_request, filter(None, each))))
            requests[scheme.cards] = UNIT * sum(request.cards for request in cards.requests)
            surcharge[GPU] += sum(r.cards * r.share(self.cards) for r in cards.requests)
            surcharge[GPU] -= requests[GPU] if scheme is HAMI else 0
        for resource in self._off_nodes(scheme):
            surcharge[resource] = requests.pop(resource, 0)
        return shape._replace(
            requests=tuple(sorted((+requests).items())),
            rules=replace(shape.rules, selector=shape.rules.selector + self.nodes),
            cards=cards if self.fit == "cards" else None,
            surcharge=tuple(sorted(item for item in surcharge.items() if item[1])),
        )

    def _off_nodes(self, scheme: Scheme | None) -> tuple[str, ...]:
        """The resources that count against a queue, but not against a node's `allocatable`."""
        if scheme is None:
            # In a dry run, HAMi's webhook adds it even to pods that will bypass the webhook.
            return (HAMI.cores,) * self.bypass
        return (scheme.percentage, *(() if self.fit == "nodes" else (scheme.memory, scheme.cores)))


NO_TERMS = Terms()


def mark_of(terms: Mapping[str, Terms]) -> str:
    """Return the annotation's value, given each task's terms."""
    given = {
        task: {
            key: value for key, value in own._asdict().items() if value != getattr(NO_TERMS, key)
        }
        for task, own in terms.items()
    }
    return orjson.dumps(given, default=list, option=orjson.OPT_SORT_KEYS).decode() if given else ""


@lru_cache(maxsize=1024)
def read_mark(mark: str) -> Mapping[str, Terms]:
    return {task: _terms(given) for task, given in orjson.loads(mark or "{}").items()}


def _terms(given: Json) -> Terms:
    nodes = tuple(
        Requirement(key, how, tuple(values)) for key, how, values in given.get("nodes", ())
    )
    pairs = {field: tuple(map(tuple, given.get(field, ()))) for field in ("shares", "cards")}
    fields: Json = given | pairs | {"nodes": nodes}
    return Terms(**fields)
