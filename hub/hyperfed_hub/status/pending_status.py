"""What only the controller can say about an object. It is worked out on reading, never stored."""

from functools import cache, lru_cache, partial

from hyperfed.jsontypes import Json
from hyperfed.quantity import format_quantity
from hyperfed_hub.model.text import listed, seen_from
from hyperfed_hub.plugins.filters import Reason
from hyperfed_hub.scheduler.scheduler import Scheduler
from hyperfed_hub.status.explain import Explainer, Explanation
from hyperfed_hub.status.reason_cache import ReasonCache


@lru_cache(maxsize=32)
def _as_json(reasons: tuple[Reason, ...]) -> list[Json]:
    return [{"cluster": c, "message": message, "never": never} for c, message, never in reasons]


class PendingStatus:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._state = scheduler, scheduler.state
        self._reason_cache = ReasonCache(self._state.members)

    def waiting(self, uid: str) -> Json | None:
        state, scheduler = self._state, self._scheduler
        if not (workload := state.workloads.get(uid)):
            return None
        named = partial(seen_from, workload.namespace)
        owners = [
            reservation.owner
            for reservation in scheduler.reservations
            if reservation.owner != str(workload)
        ]
        kept = f"the room that it needs is kept for {listed(map(named, owners))}" if owners else ""
        queue = state.quota.payer(workload.queue)
        if (owner := scheduler.closed_queues.get(queue)) not in (None, str(workload)):
            kept = f"the quota of queue {queue} is kept for {named(owner)}"
        explainer = Explainer(
            state.catalog,
            state.members,
            cache(state.capacities),
            state.quota,
            scheduler.rankings,
            self._reason_cache,
        )
        if not (why := explainer.explain(workload, state.placement(workload), kept)):
            return None
        if uid in scheduler.preempting:
            why = Explanation(
                "starts once the pods that are being removed have gone", False, why.reasons
            )
        waiting: Json = {
            "message": why.message,
            "never": why.never,
            "reasons": list(_as_json(why.reasons)),
            "hints": list(why.hints),
        }
        if position := scheduler.pending.place_of(uid):
            waiting |= {"queue": queue, "position": position}
        return waiting

    def queue_status(self, name: str) -> Json:
        used = self._state.quota.use_of(name)
        return {
            "state": "Open",
            "allocated": {r: format_quantity(amount, r) for r, amount in sorted(used.items())},
            "pending": self._scheduler.pending.depth(name),
        }

    def jobs_on(self, cluster: str) -> int:
        member = self._state.members.get(cluster)
        return len(member.assumed) + len(member.leaving) if member else 0
