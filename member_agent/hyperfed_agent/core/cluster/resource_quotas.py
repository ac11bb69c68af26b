"""Checks whether a whole gang fits a namespace's ResourceQuotas.

The API server checks one pod at a time, so it could admit only part of a gang.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from hyperfed.admission import PODS_REFUSED, QUOTA_EXCEEDED
from hyperfed.jsontypes import Json
from hyperfed.pods import amounts, pod_requests
from hyperfed.quantity import UNIT, format_quantity, is_extended
from hyperfed_agent.core.model import Verdict, rejected

_EXCEEDED = re.compile(r"exceeded quota: \S+, requested: (\S+), used: \S+, limited: (\S+)")


class Quota(NamedTuple):
    name: str
    hard: Mapping[str, int]
    used: Mapping[str, int]


def read_quotas(items: Iterable[Json]) -> list[Quota]:
    """Skips scoped quotas, which may not count these pods. One without a status has no limits."""
    quotas = []
    for item in items:
        spec, status = item.get("spec") or {}, item.get("status") or {}
        if not (spec.get("scopes") or spec.get("scopeSelector")):
            with suppress(ValueError):
                hard, used = amounts(status.get("hard")), amounts(status.get("used"))
                quotas.append(Quota(item["metadata"]["name"], hard, used))
    return quotas


def usage_of(spec: Json) -> dict[str, int]:
    """What an admitted pod is charged, under each name that a quota may have for it."""

    def limits_only(holder: Json) -> Json:
        return holder | {"resources": {"limits": (holder.get("resources") or {}).get("limits")}}

    lists = {f: [*map(limits_only, spec.get(f) or ())] for f in ("initContainers", "containers")}
    requests, limits = (
        pod_requests(spec),
        pod_requests(limits_only(spec | lists | {"overhead": {}})),
    )
    usage = {f"requests.{name}": amount for name, amount in requests.items()}
    usage |= {f"limits.{name}": n for name, n in limits.items() if not is_extended(name)}
    usage |= {name: amount for name, amount in requests.items() if not is_extended(name)}
    return usage | {"count/pods": UNIT}


def shortage(quotas: Iterable[Quota], pods: int, wanted: Counter[str]) -> Verdict | None:
    """A refusal if the pods exceed a quota. A quota that they could never fit is named first."""
    found = None
    for name, hard, used in quotas:
        for key in sorted(hard.keys() & wanted.keys()):
            if wanted[key] > max(hard[key] - used.get(key, 0), 0):
                resource = key.removeprefix("requests.").removeprefix("limits.")
                need, have, most = (
                    format_quantity(amount, resource)
                    for amount in (wanted[key], used.get(key, 0), hard[key])
                )
                message = (
                    f"its {pods} pods together would exceed the ResourceQuota {name}: "
                    f"requested: {key}={need}, used: {key}={have}, limited: {key}={most}"
                )
                if wanted[key] > hard[key]:
                    return rejected(PODS_REFUSED, message)
                found = found or rejected(QUOTA_EXCEEDED, message)
    return found


def is_used_up(message: str) -> bool:
    """Whether the message is about a quota that the pod would fit if nothing else used it."""
    if not (match := _EXCEEDED.search(message)):
        return "exceeded quota" in message
    try:
        wanted, hard = (
            amounts(dict(pair.split("=") for pair in text.split(","))) for text in match.groups()
        )
    except ValueError:
        return True
    return all(amount <= hard.get(key, amount) for key, amount in wanted.items())
