"""Defines a node group's `sharing`, and what its device plugin would make of the node's GPUs."""

from typing import Annotated, Literal, NamedTuple

import orjson
from pydantic import Field

from hyperfed.manifests.validation.fields import Model, Positive, Quantity, obeys
from hyperfed.manifests.validation.report import Report, at
from hyperfed.quantity import UNIT, parse_quantity
from hyperfed.sharing import cards
from hyperfed.sharing.cards import ALL_CORES, GPU, HAMI, MAX_CARDS, VGPU, Card
from hyperfed.sharing.mig import mig_fraction
from hyperfed.sharing.units import MIG, PRODUCT, RENAMED, STRATEGY

_DEFAULT_PRODUCT = "NVIDIA-H100-80GB-HBM3"
_DEFAULT_SLOTS = 10
_MIB = 1024**2 * UNIT
_CARD_SCHEMES = {"hami": HAMI, "volcano-vgpu": VGPU}
_FIELDS = {
    "mig-single": ({"profiles"}, set[str]()),
    "mig-mixed": ({"profiles"}, set[str]()),
    "time-slicing": ({"replicas"}, {"renamed"}),
    "mps": ({"replicas"}, {"renamed"}),
    "hami": (set[str](), {"replicas", "memory"}),
    "volcano-vgpu": (set[str](), {"replicas", "memory"}),
}
"""The fields that each scheme requires, and those that it allows."""

_Profile = Annotated[
    str, obeys(lambda name: "" if mig_fraction(name) else "is not a MIG profile such as 1g.10gb")
]


class Published(NamedTuple):
    """What a node shows of its GPUs. The amounts include those of `hyperfed.sharing.cards`."""

    allocatable: dict[str, int]
    labels: dict[str, str]


class Sharing(Model):
    """How each of the node's `nvidia.com/gpu` is shared."""

    scheme: Literal["mig-single", "mig-mixed", "time-slicing", "mps", "hami", "volcano-vgpu"]
    profiles: dict[_Profile, Positive] = Field(default_factory=dict)
    replicas: Annotated[int, Field(ge=2, le=1000)] = _DEFAULT_SLOTS
    renamed: bool = False
    memory: Quantity = "80Gi"

    def published(self, allocatable: dict[str, int], labels: dict[str, str]) -> Published:
        gpus, product = allocatable.get(GPU, 0), labels.get(PRODUCT, _DEFAULT_PRODUCT)
        own = {PRODUCT: product, f"{GPU}.count": str(gpus // UNIT)}
        if scheme := _CARD_SCHEMES.get(self.scheme):
            amounts = cards.card_amounts(scheme, self._cards("", gpus))
            amounts[scheme.cards] = gpus * self.replicas
            if scheme is VGPU:
                amounts |= {VGPU.memory: gpus * self._mebibytes, VGPU.cores: gpus * ALL_CORES}
            own |= {"gpu": "on"} if scheme is HAMI else {}
        elif self.scheme == "mig-mixed":
            amounts = {MIG + p.replace("+", "."): gpus * n for p, n in self.profiles.items()}
            own["nvidia.com/mig.strategy"] = "mixed"
        elif self.scheme == "mig-single":
            profile, count = next(iter(self.profiles.items()), ("", 0))
            amounts = {GPU: gpus * count}
            own[PRODUCT] += f"-MIG-{profile.replace('+', '.')}"
            own |= {"nvidia.com/mig.strategy": "single", f"{GPU}.count": str(amounts[GPU] // UNIT)}
        else:
            amounts = {GPU + RENAMED * self.renamed: gpus * self.replicas}
            own[PRODUCT] += "" if self.renamed else "-SHARED"
            own |= {f"{GPU}.replicas": str(self.replicas), STRATEGY: self.scheme}
        others = {name: amount for name, amount in allocatable.items() if name != GPU}
        return Published(others | amounts, labels | own)

    @property
    def _mebibytes(self) -> int:
        return parse_quantity(self.memory) // _MIB

    def _cards(self, node: str, amount: int) -> list[Card]:
        numbers = range(min(amount // UNIT, MAX_CARDS))
        return [Card(f"GPU-{node}-{n}", self.replicas, self._mebibytes, ALL_CORES) for n in numbers]

    def node_annotations(self, node: str, gpus: int, product: str) -> dict[str, str]:
        scheme, own = _CARD_SCHEMES.get(self.scheme), self._cards(node, gpus)
        if scheme is VGPU:
            rows = (f"{c.uuid},{c.slots},{c.memory},NVIDIA-{product},true,hami-core:" for c in own)
            return {VGPU.node_annotation: "".join(rows)}
        common = {"type": product, "mode": "hami-core", "health": True}
        entries = [
            {"id": c.uuid, "count": c.slots, "devmem": c.memory, "devcore": c.cores} | common
            for c in own
        ]
        return {HAMI.node_annotation: orjson.dumps(entries).decode()} if scheme else {}

    def tenant(self, node: str, used: dict[str, int]) -> tuple[dict[str, int], dict[str, str]]:
        """Return what other tenants use, and their pod's annotations. They hold whole cards."""
        scheme = _CARD_SCHEMES.get(self.scheme)
        if not (scheme and (held := self._cards(node, used.get(scheme.cards, 0)))):
            return used, {}
        text = "".join(f"{card.uuid},NVIDIA,{card.memory},{card.cores}:" for card in held)
        annotations = {scheme.pod_annotation: text}
        by_card = cards.by_position(cards.allocated(annotations), [card.uuid for card in held])
        return used | by_card, annotations

    def check(self, gpus: int, used: dict[str, int], group: str, report: Report) -> None:
        path, (required, optional) = f"{group}.sharing", _FIELDS[self.scheme]
        for field in sorted(required - self.model_fields_set):
            report.error(f"{path}.{field}", f"is required for {self.scheme}")
        for field in sorted(self.model_fields_set - required - optional - {"scheme"}):
            takes = f"it takes {' and '.join(sorted(required | optional))}"
            report.error(f"{path}.{field}", f"means nothing for {self.scheme}", takes)
        if gpus % UNIT or not 0 < gpus <= MAX_CARDS * UNIT:
            report.error(path, f"needs from 1 to {MAX_CARDS} {GPU} in the group's resources")
        if "profiles" in required & self.model_fields_set:
            self._check_profiles(f"{path}.profiles", report)
        if not 0 < self._mebibytes < 2**31:
            report.error(f"{path}.memory", "must be a card's memory, such as 80Gi")
        if scheme := _CARD_SCHEMES.get(self.scheme):
            if used.get(scheme.cards, 0) > gpus:
                message = f"counts whole cards here, and a node has {gpus // UNIT}"
                report.error(at(f"{group}.used", scheme.cards), message)
            for name in sorted(used.keys() & {VGPU.memory, VGPU.cores}):
                report.error(at(f"{group}.used", name), f"give whole cards, as {scheme.cards}")

    def _check_profiles(self, path: str, report: Report) -> None:
        if not self.profiles:
            report.error(path, "must not be empty")
        elif self.scheme == "mig-single" and len(self.profiles) > 1:
            report.error(path, "mig-single has one profile", "use mig-mixed for several")
        elif sum((mig_fraction(name) or 1) * n for name, n in self.profiles.items()) > 1:
            report.error(path, "these slices don't fit on one GPU", "count those of each GPU")
