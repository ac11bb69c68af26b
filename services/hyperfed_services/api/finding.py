"""Looks an object up for a call."""

from hyperfed.errors import NotFoundError
from hyperfed.registry import BATCH_JOB, VCJOB, Kind
from hyperfed_services.store.format import Name, Stored
from hyperfed_services.store.mirror import Mirror


def find(mirror: Mirror, kind: Kind, name: Name) -> Stored:
    if stored := mirror.objects[kind].get(name):
        return stored
    where = f" in namespace {name[0][:63]}" if name[0] else ""
    if kind is VCJOB and name in mirror.objects[BATCH_JOB]:
        where += f"; for the batch Job of that name, write {BATCH_JOB.key} or job.batch"
    raise NotFoundError(f"there is no {kind.key} {name[1][:253]}{where}")
