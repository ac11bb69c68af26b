"""Indexes the hub's PersistentVolumeClaims, and the copies of them that members have.

A claim has a placement record of its own, under its UID, which lists its copies. So those are
known while their clusters are away, and get tombstones when the claim is deleted.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress

import orjson

from hyperfed.kinds.podsets import Ref
from hyperfed.kinds.volumes import CLAIM_KIND
from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.model.records import Placement
from hyperfed_hub.model.reports import Report
from hyperfed_hub.policy.index import Users

_UID_LENGTH = 64


def copied_from(member: ClusterInfo, ref: Ref) -> str:
    """The UID of the hub's claim of which the member has a copy under that name, if it has."""
    with suppress(orjson.JSONDecodeError, KeyError, TypeError):
        return str(orjson.loads(member.contents[ref])["copyOf"])[:_UID_LENGTH]
    return ""


class SharedClaims:
    def __init__(self) -> None:
        self.refs: dict[str, Ref] = {}
        self.uids: dict[Ref, str] = {}
        self.waiting = Users[Ref]()
        """The waiting workloads that would name a claim, also by an override or a runtime."""
        self._recorded = defaultdict[str, dict[str, None]](dict)
        """The UIDs of the claims whose records list a copy, by its cluster."""
        self._reported: dict[Ref, set[str]] = {}

    def set(self, ref: Ref, uid: str | None) -> list[str]:
        """Returns the UIDs that the name had and has."""
        if old := self.uids.pop(ref, None):
            del self.refs[old]
        if uid:
            self.uids[ref], self.refs[uid] = uid, ref
        return list(filter(None, (old, uid)))

    def note_record(self, old: Placement | None, new: Placement | None) -> None:
        if old:
            for claim in old.volume_claims:
                self._recorded[claim.cluster].pop(old.uid, None)
        if new and new.uid in self.refs:
            for claim in new.volume_claims:
                self._recorded[claim.cluster][new.uid] = None

    def note_report(self, cluster: str, report: Report) -> Iterator[str]:
        """Yields the UIDs of the claims that it concerns."""
        for ref in (ref for ref in report.fixtures if ref.kind == CLAIM_KIND):
            clusters = self._reported.pop(ref, set()) - {cluster}
            clusters |= {cluster} if ref in report.contents else set()
            self._reported.update({ref: clusters} if clusters else {})
            if ref in self.uids:
                yield self.uids[ref]

    def recorded_in(self, cluster: str) -> Collection[str]:
        return self._recorded.get(cluster, ())

    def reporting(self, ref: Ref) -> list[str]:
        """The clusters that report a copy, and perhaps some that no longer do."""
        return sorted(self._reported.get(ref, ()))
