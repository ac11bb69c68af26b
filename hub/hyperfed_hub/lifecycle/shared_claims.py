"""Updates the record of a PersistentVolumeClaim that was applied to the hub, and finds its home.

Nothing here deletes a copy. That happens only once the claim itself is deleted, when
`reconcile.advance` treats its record as that of a deleted workload.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from hyperfed.kinds.podsets import Ref
from hyperfed_hub.assignments.transaction import Transaction
from hyperfed_hub.cache.shared_claims import copied_from
from hyperfed_hub.cache.state import FleetState
from hyperfed_hub.lifecycle.volumes import claim_of
from hyperfed_hub.model.records import Child, Placement, VolumeClaim
from hyperfed_hub.model.reports import AttemptId, ChildReport
from hyperfed_hub.policy.ties import Home, claims_in


def has_had_pods(child: Child, report: ChildReport | None) -> bool:
    counted = report and any(map(report.total, ("bound", "succeeded", "failed")))
    return bool(child.end or child.started or counted)


def advance_claim(
    state: FleetState, record: Placement, now: float
) -> tuple[Placement, Home | None]:
    txn = Transaction(record, now)
    # The bridge may bring a deleted claim back under the same UID. Its data then stays.
    spared = (replace(claim_of(tombstone), used=True) for tombstone in record.tombstones)
    txn.tombstones = []
    copies = {c.cluster: c for c in (*spared, *record.volume_claims) if c.cluster in state.members}
    claim = _Claim(state, record.uid, state.claims.refs[record.uid], copies)
    claim.add_copies()
    for copy in list(copies.values()):
        claim.follow(copy)
    txn.volume_claims = list(copies.values())
    return txn.result(), claim.home()


@dataclass
class _Claim:
    state: FleetState
    uid: str
    ref: Ref
    copies: dict[str, VolumeClaim]
    """By cluster. Of those that are used, the last has the newest data."""

    def _children(self, cluster: str) -> Iterator[tuple[Child, ChildReport | None]]:
        state = self.state
        for uid in state.catalog.ties.users(self.ref, cluster):
            for child in state.placements[uid].children.values():
                if child.cluster == cluster and self.ref in claims_in(child.template):
                    id_ = AttemptId(uid, child.key, child.attempt)
                    yield child, state.members[cluster].children.get(id_)

    def _has_placed(self, cluster: str) -> bool:
        return any(child.placed for child, _ in self._children(cluster))

    def add_copies(self) -> None:
        """Record the copies that orders will make, and adopt those that a hub has forgotten."""
        state, name = self.state, self.ref.name
        for cluster in state.claims.reporting(self.ref):
            member = state.members.get(cluster)
            if not (member and (uid := copied_from(member, self.ref))):
                continue
            copy_of = "" if uid == self.uid else uid
            if cluster in self.copies:
                # A tombstone must name the UID that the copy bears now.
                self.copies[cluster] = replace(self.copies[cluster], copy_of=copy_of)
                continue
            # A claim that the user has deleted keeps its record until its copies are gone.
            deleted = uid != self.uid and uid in state.placements
            if not (deleted or (member.fixtures or {}).get(self.ref)):
                adopted = VolumeClaim("", cluster, name, True, copy_of)
                known = dict(self.copies)
                self.copies.clear()
                self.copies |= {cluster: adopted} | known
        for cluster in state.catalog.ties.used_in(self.ref):
            if (
                cluster not in self.copies
                and cluster in state.members
                and self._has_placed(cluster)
            ):
                self.copies[cluster] = VolumeClaim("", cluster, name)

    def follow(self, copy: VolumeClaim) -> None:
        member = self.state.members[cluster := copy.cluster]
        gone = member.ready and self.ref not in (member.fixtures or ())
        if copy.used:
            # The agent creates it again for a job that is placed there.
            if gone and not self._has_placed(cluster):
                del self.copies[cluster]
            return
        # Nobody can say what a job did whose cluster was silent when the job was given up.
        given_up = not (member.ready or self._has_placed(cluster)) and (
            self.state.catalog.ties.homes.get(self.ref) == Home(cluster, firm=True)
        )
        if given_up or (not gone and any(has_had_pods(*each) for each in self._children(cluster))):
            self.copies[cluster] = replace(self.copies.pop(cluster), used=True)

    def home(self) -> Home | None:
        members = self.state.members
        copies = [c for c in reversed(self.copies.values()) if not members[c.cluster].spec.evicted]
        if used := next((copy.cluster for copy in copies if copy.used), None):
            return Home(used, firm=True)
        if not (starting := [copy.cluster for copy in copies if self._has_placed(copy.cluster)]):
            return None
        last = self.state.catalog.ties.homes.get(self.ref)
        cluster = last.cluster if last and last.cluster in starting else starting[0]
        return Home(cluster, firm=not members[cluster].ready)
