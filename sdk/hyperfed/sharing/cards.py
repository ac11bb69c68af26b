"""Describes the cards of a node whose GPUs HAMi or Volcano's vGPU plugin shares out.

Their schedulers fit each card by itself, and keep what they know in annotations. Here a card is
four amounts, which travel beside a node's ordinary resources under names such as
`card.hami.0.memory`. So whatever adds up or frees a node's usage handles cards too.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import orjson

from hyperfed.quantity import UNIT

GPU = "nvidia.com/gpu"
MAX_CARDS = 64
ALL_CORES = 100

PARTS = ("slots", "memory", "cores", "size")
"""A slot takes one container. `size` is the card's memory in MiB too, but is never used up."""

_PREFIX = "card."
_CORDONED = "hami.io/device-cordon"


class Scheme(NamedTuple):
    """The names that one of the two schedulers has by default."""

    name: str
    title: str
    scheduler: str
    cards: str
    memory: str
    percentage: str
    cores: str
    node_annotation: str
    pod_annotation: str

    def column(self, card: int, part: str) -> str:
        return f"{_PREFIX}{self.name}.{card}.{part}"


HAMI = Scheme(
    "hami",
    "HAMi",
    "hami-scheduler",
    GPU,
    "nvidia.com/gpumem",
    "nvidia.com/gpumem-percentage",
    "nvidia.com/gpucores",
    "hami.io/node-nvidia-register",
    "hami.io/vgpu-devices-allocated",
)
VGPU = Scheme(
    "vgpu",
    "Volcano vGPU",
    "volcano",
    "volcano.sh/vgpu-number",
    "volcano.sh/vgpu-memory",
    "volcano.sh/vgpu-memory-percentage",
    "volcano.sh/vgpu-cores",
    "volcano.sh/node-vgpu-register",
    "volcano.sh/vgpu-ids-new",
)
SCHEMES = {scheme.name: scheme for scheme in (HAMI, VGPU)}


class Card(NamedTuple):
    uuid: str
    slots: int
    memory: int
    cores: int


def is_card(resource: str) -> bool:
    """Whether it is a card's amount. Kubernetes has no resource with such a name."""
    return resource.startswith(_PREFIX) and "/" not in resource


def scheme_of(allocatable: Mapping[str, int]) -> Scheme | None:
    return next((s for s in SCHEMES.values() if s.column(0, "size") in allocatable), None)


def cards_in(scheme: Scheme, amounts: Mapping[str, int], has: Mapping[str, int]) -> Iterator[Card]:
    """Yield `amounts` by card, for a node that `has` those allocatable amounts."""
    for card in range(MAX_CARDS):
        if scheme.column(card, "size") not in has:
            return
        yield Card("", *(amounts.get(scheme.column(card, p), 0) // UNIT for p in PARTS[:3]))


def card_amounts(scheme: Scheme, cards: Iterable[Card]) -> dict[str, int]:
    return {
        scheme.column(position, part): amount * UNIT
        for position, card in enumerate(cards)
        for part, amount in zip(PARTS, (*card[1:], card.memory), strict=True)
    }


def registered(
    annotations: Mapping[str, str], allocatable: Mapping[str, int]
) -> tuple[Scheme, list[Card]] | None:
    """Read a node's cards. The annotation outlasts its device plugin, whose resource doesn't."""
    for scheme in (VGPU, HAMI):
        if (text := annotations.get(scheme.node_annotation)) and allocatable.get(scheme.cards):
            cordoned = {uuid.strip() for uuid in annotations.get(_CORDONED, "").split(",")}
            try:
                cards = [_card(entry, cordoned) for entry in _entries(scheme, text)[:MAX_CARDS]]
            except (ValueError, TypeError, LookupError, AttributeError):
                # Its units are still no whole GPUs, so it counts as having one unusable card.
                cards = []
            return scheme, cards or [Card("", 0, 1, 0)]
    return None


def _entries(scheme: Scheme, text: str) -> list[Mapping[str, object]]:
    if text.startswith("["):
        return list(orjson.loads(text))
    fields: Sequence[str] = ("id", "count", "devmem", "type", "health", "mode")
    if scheme is HAMI:
        fields = ("id", "count", "devmem", "devcore", "type", "numa", "health", "index", "mode")
    rows = (row.split(",") for row in text.split(":") if "," in row)
    return [{"devcore": ALL_CORES} | dict(zip(fields, row, strict=False)) for row in rows]


def _card(entry: Mapping[str, object], cordoned: set[str]) -> Card:
    uuid = str(entry["id"])
    slots, memory, cores = (_number(entry.get(key, 0)) for key in ("count", "devmem", "devcore"))
    if str(entry.get("health")).lower() != "true" or uuid in cordoned:
        slots = 0
    elif entry.get("mode") == "mig":
        # Which slices can still be cut is unknown here, so only an unused card is counted on.
        slots = min(slots, 1)
    return Card(uuid, slots, max(memory, 1), cores)


def _number(value: object) -> int:
    if not 0 <= (number := int(str(value))) < 2**31:
        raise ValueError(value)
    return number


def allocated(annotations: Mapping[str, str]) -> dict[str, int]:
    """Read what a pod has been given, by each card's UUID. `by_position` renames the result."""
    if HAMI.pod_annotation not in annotations and VGPU.pod_annotation not in annotations:
        return {}
    given = Counter[str]()
    for scheme in SCHEMES.values():
        text = annotations.get(scheme.pod_annotation, "")
        for entry in text.replace(";", ":").split(":")[: MAX_CARDS**2] if text else ():
            try:
                uuid, _, memory, cores, *_ = entry.split(",")
                amounts = 1, _number(memory), _number(cores)
            except ValueError:
                continue
            # A slice's UUID is that of its card, followed by its place in brackets.
            name = f"{_PREFIX}{scheme.name}.{uuid.partition('[')[0].replace('/', '')[:64]}"
            given.update({f"{name}.{p}": n * UNIT for p, n in zip(PARTS, amounts, strict=False)})
    return +given


def by_position(used: Mapping[str, int], uuids: Sequence[str]) -> dict[str, int]:
    """Name the cards by their positions on the node, so that like nodes have equal amounts."""
    result = {}
    for name, amount in used.items():
        if not is_card(name):
            result[name] = amount
            continue
        scheme, _, rest = name.removeprefix(_PREFIX).partition(".")
        uuid, _, part = rest.rpartition(".")
        if uuid in uuids:
            result[SCHEMES[scheme].column(uuids.index(uuid), part)] = amount
    return result
