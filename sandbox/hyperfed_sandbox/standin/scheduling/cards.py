"""Simulates how HAMi's scheduler and Volcano's `deviceshare` plugin give out parts of GPUs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import orjson

from hyperfed.jsontypes import Json
from hyperfed.pods import amounts
from hyperfed.quantity import UNIT
from hyperfed.sharing.cards import HAMI, SCHEMES, VGPU, Scheme
from hyperfed_sandbox.standin.objects import annotations


class Want(NamedTuple):
    """What one container asks of each of `cards` different cards. Memory is in MiB."""

    cards: int
    memory: int
    percentage: int
    cores: int


class Grant(NamedTuple):
    uuid: str
    memory: int
    cores: int


Grants = tuple[tuple[Grant, ...], ...]
"""By container."""


@dataclass(frozen=True, slots=True)
class Card:
    uuid: str
    slots: int
    memory: int
    cores: int


def cards_of(node: Json, scheme: Scheme) -> list[Card]:
    """The healthy ones. A malformed annotation registers none."""
    text = annotations(node).get(scheme.node_annotation, "")
    try:
        if scheme is HAMI and text:
            healthy = (entry for entry in orjson.loads(text) if entry.get("health"))
            return [Card(e["id"], e["count"], e["devmem"], e["devcore"]) for e in healthy]
        rows = [row.split(",") for row in text.split(":") if row]
        return [Card(row[0], int(row[1]), int(row[2]), 100) for row in rows if row[4] == "true"]
    except (ValueError, LookupError, TypeError, AttributeError):
        return []


def wants_of(spec: Json, scheme: Scheme) -> Iterator[Want]:
    for container in spec.get("containers") or ():
        limits = amounts((container.get("resources") or {}).get("limits"))
        names = scheme.cards, scheme.memory, scheme.percentage, scheme.cores
        cards, memory, percentage, cores = (limits.get(name, 0) // UNIT for name in names)
        if scheme.cards not in limits and (memory or (scheme is HAMI and (percentage or cores))):
            cards = 1
        if scheme is HAMI and scheme.cores not in limits:
            # Its webhook makes a request for all of a card's memory an exclusive one.
            cores = 100 if percentage == 100 or not (percentage or memory) else 0
        if scheme is VGPU and percentage:
            memory = 0
        if cards:
            yield Want(cards, memory, 0 if memory else percentage or 100, min(cores, 100))


def grants_of(pod: Json) -> Grants:
    text = "".join(annotations(pod).get(s.pod_annotation, "") for s in SCHEMES.values())
    rows = (row.split(",") for row in text.replace(";", ":").split(":"))
    valid = [row for row in rows if len(row) == 4 and row[2].isdecimal() and row[3].isdecimal()]
    return (tuple(Grant(row[0], int(row[2]), int(row[3])) for row in valid),) if valid else ()


def encoded(grants: Grants) -> str:
    return ";".join(
        "".join(f"{g.uuid},NVIDIA,{g.memory},{g.cores}:" for g in own) for own in grants
    )


def allocate(
    scheme: Scheme, cards: list[Card], given: list[Grant], wants: tuple[Want, ...]
) -> Grants | None:
    """By default HAMi spreads pods over a node's cards, and Volcano starts from the last."""
    given, result = list(given), []
    for want in wants:
        on = {card: [grant for grant in given if grant.uuid == card.uuid] for card in cards}
        order = cards[::-1]
        if scheme is HAMI:
            order.sort(key=lambda card: _load(card, on[card]))
        fitting = [grant for card in order if (grant := _grant(card, on[card], want))]
        if len(fitting) < want.cards:
            return None
        result.append(tuple(fitting[: want.cards]))
        given += result[-1]
    return tuple(result)


def _load(card: Card, given: list[Grant]) -> float:
    shares = (g.memory / max(card.memory, 1) + g.cores / max(card.cores, 1) for g in given)
    return len(given) / max(card.slots, 1) + sum(shares)


def _grant(card: Card, given: list[Grant], want: Want) -> Grant | None:
    memory = want.memory or card.memory * want.percentage // 100
    cores = sum(grant.cores for grant in given)
    refused = (
        len(given) >= card.slots
        or sum(grant.memory for grant in given) + memory > card.memory
        or cores + want.cores > card.cores
        or (want.cores == 100 == card.cores and given)
        or cores == card.cores
    )
    return None if refused else Grant(card.uuid, memory, want.cores)
