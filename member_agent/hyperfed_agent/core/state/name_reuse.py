"""Works out when it is safe to reuse the name of a VCJob that was deleted before its pods.

Volcano's controller can't drop such a job from its cache at once, and retries with a delay that
doubles. The retry that is pending when the last pod goes drops whichever job has the name by then,
which stays Pending. It comes within as long again as the pods outlived their job.
"""

from hyperfed_agent.core.model import Ref

_LONGEST_RETRY_SECONDS = 180
_LAG_SECONDS = 1


class NameReuse:
    def __init__(self) -> None:
        self._deleted_at: dict[Ref, float] = {}
        self._safe_at: dict[Ref, float] = {}

    def left_pods(self, ref: Ref, now: float) -> None:
        self._deleted_at[ref] = now

    def pods_gone(self, ref: Ref, now: float) -> None:
        if (since := self._deleted_at.pop(ref, None)) is not None:
            self._safe_at = {other: at for other, at in self._safe_at.items() if at > now}
            self._safe_at[ref] = now + min(now - since, _LONGEST_RETRY_SECONDS) + _LAG_SECONDS

    def safe_at(self, ref: Ref) -> float:
        return self._safe_at.get(ref, 0)
