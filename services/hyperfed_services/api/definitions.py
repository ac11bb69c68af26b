"""Checks that definitions of kinds stay consistent with the workloads that use them."""

from collections.abc import Container, Iterator, Sequence

from hyperfed.errors import InvalidError, Problem
from hyperfed.registry import DEFINITIONS, DESCRIBED_AT, described_type, is_foreign, kinds_added_by
from hyperfed_services.store.format import Stored
from hyperfed_services.store.listers import Listers
from hyperfed_services.store.lookup import stored_definitions

_MOST_NAMED = 5


def _users(definition: Stored, listers: Listers, leaving: Container[Stored] = ()) -> str:
    names = [
        f"{stored.kind.key} {'/'.join(stored.name)}"
        for kind in kinds_added_by([definition.object])
        for stored in listers.objects[kind].values()
        if stored.object["apiVersion"] == kind.api_version and stored not in leaving
    ]
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def refuse_if_used(definition: Stored, listers: Listers, leaving: Container[Stored] = ()) -> None:
    if users := _users(definition, listers, leaving):
        name = f"{definition.kind.key} {definition.name[1]}"
        raise InvalidError(f"{name} is in use by {users}; delete those first")


def definition_problems(
    written: Sequence[Stored], listers: Listers
) -> Iterator[tuple[int, Problem]]:
    """Yields problems unless each type keeps at most one definition, and each workload has one."""
    if not any(new.kind.defined or new.kind in DEFINITIONS for new in written):
        return
    replaced = {(new.kind, new.name) for new in written}
    kept = (old for old in stored_definitions(listers) if (old.kind, old.name) not in replaced)
    by_type = {described_type(old.object): old for old in kept}
    for index, new in enumerate(written):
        if new.kind not in DEFINITIONS:
            continue
        described, old = described_type(new.object), listers.objects[new.kind].get(new.name)
        if (first := by_type.setdefault(described, new)) is not new:
            message = f"{first.kind.key} {first.name[1]} already describes this kind"
            yield index, Problem(message, DESCRIBED_AT, "edit or delete that one")
        if old and described_type(old.object) != described and (users := _users(old, listers)):
            hint = "give the new definition another name"
            yield index, Problem(f"can't change while it is in use by {users}", DESCRIBED_AT, hint)
    for index, new in enumerate(written):
        if is_foreign(new.object) and (new.kind.api_version, new.kind.name) not in by_type:
            yield index, Problem("its definition has been deleted or changed", "kind")
