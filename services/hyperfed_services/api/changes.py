"""Works out what an apply would store, or why it is refused. It only reads the mirror."""

import secrets
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from hyperfed import marks
from hyperfed.errors import ConflictError, InvalidError, Problem
from hyperfed.jsontypes import Json
from hyperfed.manifests.validation.checking import check_again
from hyperfed.registry import CLUSTER, kind_of
from hyperfed_hub.dryrun.plan import with_objects
from hyperfed_hub.lifecycle.validation import (
    ChildNames,
    override_faults,
    override_problems,
    review_edit,
)
from hyperfed_hub.model.text import timestamp
from hyperfed_hub.policy.catalog import OVERRIDE_KINDS, Catalog
from hyperfed_services.api.definitions import definition_problems
from hyperfed_services.api.ownership import refuse_other_owner
from hyperfed_services.controllers.flows.edits import flow_problems
from hyperfed_services.rpc import RefusedError
from hyperfed_services.store.format import Stored
from hyperfed_services.store.listers import Listers
from hyperfed_services.store.lookup import existing
from hyperfed_services.store.patches import merge_patch, unmentioned

# As Kubernetes: no vowels, so that no word comes out.
_NAME_LETTERS = "bcdfghjklmnpqrstvwxz2456789"
_TICK = 1e-6
"""Between the ages of objects that come together, so that they queue in file order."""


class Change(NamedTuple):
    old: Stored | None
    new: Stored

    @property
    def writes(self) -> bool:
        return self.new is not self.old


def name_generated(obj: Json, listers: Listers) -> Json:
    metadata = obj["metadata"]
    taken = listers.objects[kind_of(obj)]
    name = metadata.get("name")
    while not name:
        name = metadata["generateName"] + "".join(secrets.choice(_NAME_LETTERS) for _ in range(5))
        name = None if (metadata.get("namespace", ""), name) in taken else name
    return obj | {"metadata": metadata | {"name": name}}


def _content(obj: Json) -> Json:
    """What makes a new generation when it changes."""
    return obj | {"metadata": obj["metadata"].get("annotations", {}).get(marks.OUTLINE)}


def _still_patched(obj: Json, patched: Json) -> Json:
    try:
        return check_again(merge_patch(obj, patched), obj)
    except InvalidError as error:
        hint = f"together with what an earlier patch set on {obj['metadata']['name']}"
        raise InvalidError(replace(problem, hint=hint) for problem in error.problems) from None


def change_for(obj: Json, listers: Listers, now: float, patched: Json | None = None) -> Change:
    """`patched` is given for a patch. An apply keeps what patches set and it doesn't mention."""
    old, metadata = existing(obj, listers), dict(obj["metadata"])
    version = metadata.pop("resourceVersion", "")
    obj = obj | {"metadata": metadata}
    if old is None:
        # Only a bridged object comes with a UID.
        metadata.setdefault("uid", str(uuid.uuid4()))
        metadata |= {"generation": 1, "creationTimestamp": timestamp(now)}
        return Change(None, Stored(obj, now))
    refuse_other_owner(old, obj)
    if patched is None:
        patched = unmentioned(old.patched, obj)
        obj = _still_patched(obj, patched) if patched else obj
    before = old.object["metadata"]
    generation = before["generation"] + (_content(obj) != _content(old.object))
    own = {field: before[field] for field in ("uid", "creationTimestamp")}
    obj["metadata"] = obj["metadata"] | own | {"generation": generation}
    if obj == old.object and patched == old.patched:
        return Change(old, old)
    # Only an edit conflicts. A status that moved on since the read doesn't.
    known = version.isascii() and version.isdigit() and len(version) < 20
    if version and not (known and old.revision <= int(version) <= listers.revision):
        raise ConflictError(
            f"{old.kind.key} {old.name[1]} was edited after resourceVersion {version[:20]}; "
            "get it again and redo the change, or leave resourceVersion out"
        )
    return Change(old, Stored(obj, old.created, patched))


@dataclass
class Review:
    listers: Listers
    names: ChildNames
    restart: bool = False

    def changes(self, objects: Sequence[Json], now: float) -> list[Change]:
        changes = [change_for(o, self.listers, now + n * _TICK) for n, o in enumerate(objects)]
        self.check(changes)
        return changes

    def check(self, changes: Sequence[Change]) -> None:
        """Raises RefusedError with every problem."""
        rules = [c.new.object for c in changes if c.writes and not c.new.workload]
        catalog = with_objects(self.listers.catalog, rules) if rules else self.listers.catalog
        problems = [*_repeats(changes), *self._override_problems(changes, catalog)]
        problems += definition_problems([change.new for change in changes], self.listers)
        batch = ChildNames()
        replaced = {(c.old.kind.key, *c.old.name) for c in changes if c.old and c.writes}
        for index, (old, new) in enumerate(changes):
            if not (workload := new.workload) or new is old:
                continue
            found = [*self.names.clashes(workload, replaced), *batch.clashes(workload)]
            batch.add(workload)
            placement = self.listers.placements.get(new.uid)
            if old:
                restart = self.restart
                found += review_edit(old.object, new.object, workload, placement, restart=restart)
            if not (old and _content(old.object) == _content(new.object)):
                found += override_problems(workload, catalog)
            problems += [(index, problem) for problem in found]
        problems += flow_problems(self.listers, changes, restart=self.restart)
        if problems:
            raise RefusedError(sorted(problems, key=lambda pair: pair[0]))

    def _override_problems(
        self, changes: Sequence[Change], catalog: Catalog
    ) -> Iterator[tuple[int, Problem]]:
        """An override policy must work on every unfinished job that it selects."""
        edited = {change.new.uid for change in changes if change.writes}
        for index, change in enumerate(changes):
            policy = change.new
            if not (change.writes and policy.kind.name in OVERRIDE_KINDS):
                continue
            by = f"{policy.kind.name} {policy.name[1]}"
            for uid, stored in self.listers.workloads.items():
                placement, workload = self.listers.placements.get(uid), stored.workload
                if not workload or uid in edited or (placement and placement.outcome):
                    continue
                for fault, cluster in override_faults(workload, catalog).items():
                    if fault.startswith((f"{by}:", f"{by} ")):
                        message = f"for {workload} in {cluster}, {fault}"
                        yield index, Problem(message, "spec.overrideRules")


def _repeats(changes: Sequence[Change]) -> Iterator[tuple[int, Problem]]:
    seen = set()
    for index, (_, new) in enumerate(changes):
        if (new.kind, new.name) in seen:
            yield index, Problem(f"{new.kind.key} {new.name[1]} is given twice", "metadata.name")
        seen.add((new.kind, new.name))


def bare_cluster(name: str) -> Json:
    return {"apiVersion": CLUSTER.api_version, "kind": CLUSTER.name, "metadata": {"name": name}}
