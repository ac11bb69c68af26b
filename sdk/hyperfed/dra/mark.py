"""Reads and writes `marks.DEVICE_CLAIMS`, which says what a child's claims are in its cluster."""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import orjson

from hyperfed.admission import encode
from hyperfed.dra.claims import CLAIM, read_spec
from hyperfed.jsontypes import Json
from hyperfed.kinds.podsets import DeviceClaim, PodShape, Ref, claim_refs


class Resolved(NamedTuple):
    """One claim or template. The field names are the stored format."""

    devices: str = "{}"
    """Its requests and constraints, as JSON."""
    charge: tuple[tuple[str, int], ...] = ()
    """The most that it can cost in the cluster."""
    accelerators: tuple[tuple[str, int], ...] = ()
    """For each request that can get any, how many. 0 if that depends on the node."""
    unfitted: tuple[str, ...] = ()
    """What the hub has left to the member's scheduler, in words."""


Claims = Mapping[Ref, Resolved]


def mark_of(claims: Claims) -> str:
    return encode({f"{ref.kind}/{ref.name}": each._asdict() for ref, each in claims.items()})


@lru_cache(maxsize=1024)
def read_mark(mark: str, namespace: str) -> Claims:
    """A malformed mark, as an override could write it, counts as none."""
    try:
        claims = {
            Ref(name.partition("/")[0], namespace, name.partition("/")[2]): Resolved(
                str(each["devices"]),
                tuple((str(resource), int(n)) for resource, n in each["charge"]),
                tuple((str(request), int(n)) for request, n in each["accelerators"]),
                tuple(map(str, each["unfitted"])),
            )
            for name, each in orjson.loads(mark).items()
        }
        for claim in claims.values():
            read_spec(claim.devices)
    except (ValueError, TypeError, AttributeError, KeyError):
        return {}
    return claims


def accelerators_of(container: Json, pod: Json, namespace: str, known: Claims) -> int | None:
    """Return how many a container's claims give it, or None if that depends on the node."""
    refs = claim_refs(namespace, pod)
    given = {
        (ref, entry.get("name"), request): count
        for entry in container.get("resources", {}).get("claims") or ()
        if (ref := refs.get(entry.get("name"))) and ref in known
        for request, count in known[ref].accelerators
        if entry.get("request") in (None, "", request)
    }
    return sum(given.values()) if all(given.values()) else None


def with_claims(shape: PodShape, known: Claims) -> PodShape:
    claims = tuple(
        DeviceClaim(known[ref].devices, known[ref].charge, ref if ref.kind == CLAIM else None)
        for ref in shape.unread_claims
        if ref in known and known[ref] != Resolved()
    )
    unread = tuple(ref for ref in shape.unread_claims if ref not in known)
    return shape._replace(claims=claims, unread_claims=unread)
