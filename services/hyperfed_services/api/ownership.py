"""Keeps the bridge and the gRPC API from changing each other's objects.

The bridge's mark is in `metadata.managedFields`, which checking drops, so no client can set it.
"""

from hyperfed.errors import InvalidError
from hyperfed.jsontypes import Json
from hyperfed.registry import Kind
from hyperfed_services.store.format import Stored

_MANAGER = "hyperfed-bridge/"


def bridged(obj: Json, uid: str, origin: str) -> Json:
    """Marks a checked object as the bridge's. `origin` names its control cluster, if known."""
    own = {"uid": uid, "managedFields": [{"manager": _MANAGER + origin}]}
    return obj | {"metadata": obj["metadata"] | own}


def origin_of(obj: Json) -> str | None:
    """Returns the control cluster of a bridged object, or None if the gRPC API owns it."""
    managers = obj["metadata"].get("managedFields")
    return managers[0]["manager"].removeprefix(_MANAGER) if managers else None


def is_from(stored: Stored, origin: str) -> bool:
    """Whether it is bridged, and not known to come from another control cluster."""
    own = origin_of(stored.object)
    return own is not None and (own == origin or not own or not origin)


def refuse_other_owner(old: Stored, new: Json) -> None:
    origin, named = origin_of(new), f"{old.kind.key} {old.name[1]}"
    if origin is None:
        refuse_if_bridged(old, "change it there with kubectl" + _suspending(old.kind))
    elif origin_of(old.object) is None:
        raise InvalidError(
            f"the hub has a {named} that was applied with hyperfed; delete one of the two"
        )
    elif old.kind.runs and old.uid != new["metadata"]["uid"]:
        raise InvalidError(
            f"the hub has a {named} from another control cluster; "
            "remove that with `hyperfed delete --force`, or use another name"
        )


def refuse_if_bridged(stored: Stored, advice: str) -> None:
    if origin_of(stored.object) is not None:
        raise InvalidError(
            f"{stored.kind.key} {stored.name[1]} comes from the control cluster; {advice}"
        )


def _suspending(kind: Kind) -> str:
    return ", where the annotation hyperfed.io/suspend suspends and resumes it" if kind.runs else ""
