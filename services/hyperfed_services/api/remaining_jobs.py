"""Lists the jobs that a cluster may still have, for `cluster remove`."""

from collections.abc import Iterable, Mapping

from hyperfed.errors import InvalidError
from hyperfed.v1.api_pb2 import Leftover
from hyperfed_hub.model.records import Placement

UNFINISHED, FINISHED, LEAVING = "unfinished", "finished", "being removed"
_MOST_NAMED = 20


def remaining_jobs(placements: Mapping[str, Placement], cluster: str) -> list[Leftover]:
    found = set()
    for placement in placements.values():
        for child in placement.children.values():
            if child.cluster == cluster and (child.placed or (child.end and not child.expired)):
                found.add((placement.namespace, child.name, FINISHED if child.end else UNFINISHED))
        stones = (stone for stone in placement.tombstones if stone.cluster == cluster)
        found |= {(placement.namespace, stone.name, LEAVING) for stone in stones}
    return [Leftover(namespace=ns, name=name, state=state) for ns, name, state in sorted(found)]


def _named(job: Leftover) -> str:
    return job.name if job.namespace == "default" else f"{job.namespace}/{job.name}"


def refuse_if_busy(cluster: str, jobs: Iterable[Leftover]) -> None:
    names = list(dict.fromkeys(_named(job) for job in jobs if job.state != FINISHED))
    if names:
        more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        raise InvalidError(
            f"cluster {cluster} still has {', '.join(names[:_MOST_NAMED])}{more}; drain it, or "
            "delete those jobs. If it is gone for good, use `cluster remove --force`"
        )
