"""Describes how a member's admission plugins change a pod, as far as that affects where it fits.

A change is kept as canonical JSON, so that equal ones are equal strings. No change is "".
"""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import orjson

from hyperfed.jsontypes import Json
from hyperfed.kinds.podsets import PodShape
from hyperfed.pods import (
    CONDITION_TAINTS,
    REQUIRED,
    NodeRules,
    Toleration,
    pod_requests,
    read_tolerations,
)
from hyperfed.quantity import format_quantity, is_extended

EXTENDED_RESOURCE_TOLERATION = "ExtendedResourceToleration"
LONGEST_CHANGE = 8 << 10

# Reasons in an agent's reports that the hub acts on.
PODS_REFUSED = "PodsRefused"
QUOTA_EXCEEDED = "QuotaExceeded"
PODS_CHANGED = "PodsChanged"
CONTENT_DIFFERS = "ContentDiffers"
DEPENDENCY_REFUSED = "DependencyRefused"

_REFUSAL = re.compile(r"is forbidden: |is invalid: |denied (the )?request|failed calling webhook")
# A new namespace or quota causes these for a moment.
_STARTING_UP = re.compile(r'serviceaccount "default" not found|status unknown for quota')


def is_refusal(message: str) -> bool:
    """Whether the API server's message means that a retry wouldn't get the pod created."""
    return bool(_REFUSAL.search(message)) and not _STARTING_UP.search(message)


class Change(NamedTuple):
    requests: tuple[tuple[str, int], ...] = ()
    """The amounts that admission adds. They may be negative."""
    rules: NodeRules = NodeRules()
    """Its selector and tolerations are added. Its terms, if any, replace the pod's."""

    def applied_to(self, shape: PodShape) -> PodShape:
        requests, own, added = Counter(dict(shape.requests)), shape.rules, self.rules
        requests.update(dict(self.requests))
        rules = replace(
            own,
            selector=own.selector + added.selector,
            terms=added.terms or own.terms,
            tolerations=own.tolerations + added.tolerations,
        )
        return shape._replace(requests=tuple(sorted((+requests).items())), rules=rules)

    def allows_for(self, real: "Change") -> bool:
        """Whether a pod with the `real` change fits wherever one with this change does."""
        mine, other = dict(self.requests), dict(real.requests)
        return (
            all(other.get(name, 0) <= mine.get(name, 0) for name in mine | other)
            and set(real.rules.selector) <= set(self.rules.selector)
            and real.rules.terms == self.rules.terms
            and set(self.rules.tolerations) <= set(real.rules.tolerations)
        )

    def __str__(self) -> str:
        parts = [
            f"{'-' * (amount < 0)}{format_quantity(abs(amount), name)} {name}"
            for name, amount in self.requests
        ]
        if keys := ", ".join(item.key for item in self.rules.selector):
            parts.append(f"a node selector on {keys}")
        if self.rules.terms:
            parts.append("a node affinity")
        if keys := ", ".join(item.key or "any taint" for item in self.rules.tolerations):
            parts.append(f"a toleration of {keys}")
        return " and ".join(parts) or "nothing"


def encode(change: Json) -> str:
    return orjson.dumps(change, option=orjson.OPT_SORT_KEYS).decode() if change else ""


@lru_cache(maxsize=4096)
def read_change(text: str) -> Change:
    """Parse a change. Text that is malformed or too long counts as no change."""
    try:
        given = orjson.loads(text) if 0 < len(text) <= LONGEST_CHANGE else {}
        terms = {REQUIRED: {"nodeSelectorTerms": given.get("nodeSelectorTerms")}}
        spec = {field: given.get(field) for field in ("nodeSelector", "tolerations")}
        rules = NodeRules.of(spec | {"affinity": {"nodeAffinity": terms}})
        change = Change(tuple(sorted(given.get("requests", {}).items())), rules)
        requirements = (*rules.selector, *(r for term in rules.terms for r in chain(*term)))
        words = [*chain(*rules.tolerations), *(w for r in requirements for w in (*r[:2], *r[2]))]
    except (ValueError, TypeError, AttributeError, KeyError):
        return Change()
    amounts = (amount for _, amount in change.requests)
    sound = all(type(w) is str for w in words) and all(type(n) is int for n in amounts)
    return change if sound else Change()


def _terms(spec: Json) -> list[Json]:
    required = ((spec.get("affinity") or {}).get("nodeAffinity") or {}).get(REQUIRED) or {}
    return required.get("nodeSelectorTerms") or []


def extended_toleration(resource: str) -> Toleration:
    """Return the toleration that ExtendedResourceToleration gives a pod with this resource."""
    return Toleration(resource, "Exists", effect="NoSchedule")


def extended_tolerations(shape: PodShape) -> tuple[Toleration, ...]:
    return tuple(extended_toleration(name) for name, _ in shape.requests if is_extended(name))


def tolerating_extended(shape: PodShape) -> NodeRules:
    rules, added = shape.rules, extended_tolerations(shape)
    return replace(rules, tolerations=rules.tolerations + added) if added else rules


def change_between(sent: Json, admitted: Json, *, extended_tolerated: bool = False) -> Json:
    """Compare a pod spec as it was sent with the same spec as it was admitted.

    With `extended_tolerated`, tolerations for extended resources are left out, since the hub adds
    those itself.
    """
    before, after = pod_requests(sent), pod_requests(admitted)
    added = {name: after.get(name, 0) - before.get(name, 0) for name in before | after}
    known = set(read_tolerations(sent.get("tolerations")))
    if extended_tolerated:
        known.update(map(extended_toleration, filter(is_extended, after)))
    tolerations = [
        {field: value for field, value in item._asdict().items() if value}
        for item in read_tolerations(admitted.get("tolerations"))
        # Every pod gets some of these, so as to outlast a node's short trouble.
        if item not in known and not item.key.startswith(CONDITION_TAINTS)
    ]
    selector = (admitted.get("nodeSelector") or {}).items()
    same_terms = NodeRules.of(sent).terms == NodeRules.of(admitted).terms
    change = {
        "requests": {name: amount for name, amount in added.items() if amount},
        "nodeSelector": dict(selector - (sent.get("nodeSelector") or {}).items()),
        "nodeSelectorTerms": [] if same_terms else _terms(admitted),
        "tolerations": tolerations,
    }
    return {field: value for field, value in change.items() if value}


def mark_of(changes: Mapping[str, str]) -> str:
    """Return the value of the annotation `marks.ADMISSION`, given the change for each task."""
    return encode({task: orjson.loads(text) for task, text in changes.items() if text})


@lru_cache(maxsize=1024)
def read_mark(mark: str) -> Mapping[str, str]:
    try:
        return {task: encode(change) for task, change in orjson.loads(mark).items()}
    except (ValueError, TypeError, AttributeError):
        return {}
