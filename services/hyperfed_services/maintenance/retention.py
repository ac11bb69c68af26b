"""Deletes workloads and flows some time after they have finished. Their events go with them."""

from collections.abc import Callable
from contextlib import suppress
from itertools import filterfalse

from hyperfed.errors import ConflictError, NotFoundError, UnavailableError
from hyperfed.registry import JOBFLOW
from hyperfed_services.api.writer import ObjectWriter
from hyperfed_services.controllers.arrays.storage import array_record
from hyperfed_services.controllers.flows.storage import flow_record
from hyperfed_services.runtime.clock import Clock
from hyperfed_services.store.format import Stored
from hyperfed_services.store.listers import Listers

_SWEEP_SECONDS = 60


async def expire_workloads(
    listers: Listers,
    writer: ObjectWriter,
    seconds: float,
    clock: Clock,
    spared: Callable[[Stored], bool] | None = None,
) -> None:
    while True:
        cutoff = clock.now() - seconds
        due = [
            stored
            for uid, placement in listers.placements.items()
            if placement.outcome and placement.outcome.at <= cutoff
            if (stored := listers.workloads.get(uid)) and not stored.array_task
        ]
        for uid, array in listers.arrays.items():
            outcome = array_record(listers, uid).outcome
            due += [array] if outcome and outcome.at <= cutoff else []
        for flow in listers.objects[JOBFLOW].values():
            outcome = flow_record(listers, flow.uid).outcome
            due += [flow] if outcome and outcome.at <= cutoff else []
        with suppress(UnavailableError):
            for stored in filterfalse(spared, due) if spared else due:
                # By UID, since the name may have been taken by a new workload meanwhile.
                with suppress(NotFoundError, ConflictError):
                    await writer.delete(stored.kind, stored.name, stored.uid, force=True)
        await clock.sleep(min(max(seconds / 4, 0.1), _SWEEP_SECONDS))
