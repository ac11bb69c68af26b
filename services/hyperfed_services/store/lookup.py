"""Looks up stored objects and kinds by the names that callers give."""

from hyperfed.errors import NotFoundError
from hyperfed.jsontypes import Json
from hyperfed.registry import BATCH_JOB, DEFINITIONS, VCJOB, Kind, kind_of, kinds_added_by
from hyperfed.registry import find_kind as find_known_kind
from hyperfed_services.store.format import Name, Stored
from hyperfed_services.store.listers import Listers


def find(listers: Listers, kind: Kind, name: Name) -> Stored:
    if stored := listers.objects[kind].get(name):
        return stored
    where = f" in namespace {name[0][:63]}" if name[0] else ""
    if kind is VCJOB and name in listers.objects[BATCH_JOB]:
        where += f"; for the batch Job of that name, write {BATCH_JOB.key} or job.batch"
    raise NotFoundError(f"there is no {kind.key} {name[1][:253]}{where}")


def existing(obj: Json, listers: Listers) -> Stored | None:
    metadata = obj["metadata"]
    return listers.objects[kind_of(obj)].get((metadata.get("namespace", ""), metadata["name"]))


def stored_definitions(listers: Listers) -> list[Stored]:
    return [stored for kind in DEFINITIONS for stored in listers.objects[kind].values()]


def definitions(listers: Listers) -> list[Json]:
    return [stored.object for stored in stored_definitions(listers)]


def find_kind(word: str, listers: Listers) -> Kind:
    """A built-in kind, or one that a stored definition adds."""
    return find_known_kind(word, kinds_added_by(s.object for s in stored_definitions(listers)))
