"""Deletes workloads and flows some time after they have finished. Their events go with them."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import filterfalse

from hyperfed.errors import ConflictError, NotFoundError, UnavailableError
from hyperfed.registry import JOBFLOW
from hyperfed_services.api.writer import ObjectWriter
from hyperfed_services.controllers.flows.storage import flow_record
from hyperfed_services.store.format import Stored
from hyperfed_services.store.mirror import Mirror

_SWEEP_SECONDS = 60


async def expire_workloads(
    mirror: Mirror,
    writer: ObjectWriter,
    seconds: float,
    spared: Callable[[Stored], bool] | None = None,
) -> None:
    while True:
        cutoff = time.time() - seconds
        due = [
            stored
            for uid, placement in mirror.placements.items()
            if placement.outcome and placement.outcome.at <= cutoff
            if (stored := mirror.workloads.get(uid))
        ]
        for flow in mirror.objects[JOBFLOW].values():
            outcome = flow_record(mirror, flow.uid).outcome
            due += [flow] if outcome and outcome.at <= cutoff else []
        with suppress(UnavailableError):
            for stored in filterfalse(spared, due) if spared else due:
                # By UID, since the name may have been taken by a new workload meanwhile.
                with suppress(NotFoundError, ConflictError):
                    await writer.delete(stored.kind, stored.name, stored.uid, force=True)
        await asyncio.sleep(min(max(seconds / 4, 0.1), _SWEEP_SECONDS))
