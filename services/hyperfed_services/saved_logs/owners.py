"""Tells which jobs may have saved logs: the stored workloads, and the last of each flow's step."""

from hyperfed.registry import JOBFLOW
from hyperfed_services.store import format as fmt
from hyperfed_services.store.indexer import Delta
from hyperfed_services.store.listers import Listers


class Owners:
    def __init__(self, listers: Listers) -> None:
        self._listers = listers
        self._launches: dict[str, str] = {}
        """The UID of each step's last workload, which may be gone, by FLOW/STEP."""
        self._flows: dict[str, str] = {}
        """The UID of the flow of each of those."""
        self._namespaces: dict[str, str] = {}
        """By a flow's UID."""
        listers.listen(self._on_delta)

    def _on_delta(self, delta: Delta) -> None:
        for old, new in delta.objects:
            if old and old.kind is JOBFLOW:
                self._namespaces.pop(old.uid, None)
            if new and new.kind is JOBFLOW:
                self._namespaces[new.uid] = new.name[0]
        for path in delta.records.get(fmt.STEPS, ()):
            self._flows.pop(self._launches.pop(path, ""), None)
            if launch := self._listers.steps.get(path, {}).get("latest"):
                self._launches[path] = launch["uid"]
                self._flows[launch["uid"]] = path.partition("/")[0]

    def namespace_of(self, uid: str) -> str:
        """Returns "" if nothing has this UID any more."""
        if job := self._listers.workloads.get(uid):
            return job.name[0]
        return self._namespaces.get(self._flows.get(uid, ""), "")
