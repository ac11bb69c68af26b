"""Reads what a ResourceClaim or its template asks for, in any version of the API.

A claim's requests are kept as canonical JSON, so that equal ones are equal strings.
"""

from functools import lru_cache
from typing import NamedTuple

import orjson

from hyperfed.admission import encode
from hyperfed.jsontypes import Json
from hyperfed.pods import Toleration, read_tolerations

CLAIM, TEMPLATE = "ResourceClaim", "ResourceClaimTemplate"
LONGEST_CLAIMS = 48 << 10
"""The characters of all claims of one job. They are stored with it, in an annotation."""
ALL = 0
"""The `count` of a request for all of a node's matching devices."""


class Choice(NamedTuple):
    """A request, or one of its `firstAvailable`, which is then named REQUEST/ALTERNATIVE."""

    name: str
    device_class: str
    selectors: tuple[str, ...] = ()
    devices: int = 1
    tolerations: tuple[Toleration, ...] = ()
    admin_access: bool = False

    @property
    def request(self) -> str:
        return self.name.partition("/")[0]


class Constraint(NamedTuple):
    """The devices of these requests, or of all if it names none, must agree in an attribute."""

    attribute: str
    requests: frozenset[str]

    def covers(self, choice: Choice) -> bool:
        return not self.requests or not self.requests.isdisjoint((choice.name, choice.request))


class ClaimSpec(NamedTuple):
    requests: tuple[tuple[Choice, ...], ...] = ()
    constraints: tuple[Constraint, ...] = ()
    unfitted: tuple[str, ...] = ()
    """Its fields that only the member's scheduler honours."""

    @property
    def choices(self) -> list[Choice]:
        return [choice for request in self.requests for choice in request]


def requests_of(obj: Json) -> Json:
    """Return the fields of a claim or a template that decide where it fits."""
    spec = obj.get("spec") or {}
    devices = (spec.get("spec") or spec).get("devices") or {}
    return {field: devices.get(field) or [] for field in ("requests", "constraints")}


def content_of(obj: Json) -> str:
    """Return `requests_of` as text. An allocated claim also has the nodes that can use it."""
    content = requests_of(obj)
    if (allocation := (obj.get("status") or {}).get("allocation")) is not None:
        content["allocatedOn"] = (allocation.get("nodeSelector") or {}).get("nodeSelectorTerms", [])
    return encode(content)


@lru_cache(maxsize=1024)
def read_spec(content: str) -> ClaimSpec:
    """Raises ValueError for what no API server would have stored."""
    try:
        devices = orjson.loads(content)
        spec = _spec(devices.get("requests", ()), devices.get("constraints", ()))
        hash(spec)
    except (TypeError, AttributeError, KeyError) as error:
        raise ValueError(f"a claim is malformed: {error!r}") from None
    return spec


def _spec(requests: list[Json], constraints: list[Json]) -> ClaimSpec:
    # v1beta1 has no `exactly`, and has its fields in the request itself.
    named = [
        [(f"{request['name']}/{sub['name']}", sub) for sub in request.get("firstAvailable") or ()]
        or [(request["name"], request.get("exactly") or request)]
        for request in requests
    ]
    matched = [item for item in constraints if item.get("matchAttribute")]
    unfitted = {
        "a claim's distinctAttribute": len(matched) < len(constraints),
        "a claim's capacity requests": any(c.get("capacity") for each in named for _, c in each),
    }
    return ClaimSpec(
        tuple(tuple(_choice(*pair) for pair in each) for each in named),
        tuple(
            Constraint(str(item["matchAttribute"]), frozenset(item.get("requests") or ()))
            for item in matched
        ),
        tuple(words for words, used in unfitted.items() if used),
    )


def _choice(name: str, fields: Json) -> Choice:
    return Choice(
        str(name),
        str(fields["deviceClassName"]),
        tuple(str(selector["cel"]["expression"]) for selector in fields.get("selectors") or ()),
        ALL if fields.get("allocationMode") == "All" else max(int(fields.get("count") or 1), 1),
        read_tolerations(fields.get("tolerations")),
        bool(fields.get("adminAccess")),
    )
