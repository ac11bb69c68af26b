"""Tracks a workload's PersistentVolumeClaims: which have data, and when to delete them."""

from collections.abc import Container, Iterable
from dataclasses import replace

from hyperfed.kinds.podsets import Ref
from hyperfed.kinds.volumes import CLAIM_KIND, claim_names
from hyperfed_hub.lifecycle.context import Context, WorkloadContext
from hyperfed_hub.model.records import Child, Stage, Tombstone, VolumeClaim


def remove_claims(context: Context, claims: list[VolumeClaim]) -> None:
    """Delete each claim once its cluster's attempts are gone, since one could create it anew."""
    txn = context.txn
    busy = {tombstone.cluster for tombstone in txn.tombstones if tombstone.attempt}
    for claim in claims:
        if claim.cluster not in context.members:
            txn.volume_claims.remove(claim)
        elif claim.cluster not in busy:
            txn.volume_claims.remove(claim)
            key = "/".join(filter(None, ("claim", claim.name, claim.copy_of)))
            api_kind = f"v1/{CLAIM_KIND}"
            tombstone = Tombstone(key, claim.name, 0, claim.cluster, api_kind, at=txn.now)
            txn.tombstones.append(tombstone)


def kept_until_deletion(claims: Iterable[VolumeClaim], ended: Container[str]) -> list[VolumeClaim]:
    """Free the claims of these children from their TTL, after a restore.

    An attempt that the backup doesn't know may have made such a claim again, and written to it.
    """
    return [replace(claim, key="") if claim.key in ended else claim for claim in claims]


def claim_of(tombstone: Tombstone) -> VolumeClaim:
    """The claim for which `remove_claims` made the tombstone. It belongs to no child."""
    copy_of = "".join(tombstone.key.split("/")[2:])
    return VolumeClaim("", tombstone.cluster, tombstone.name, copy_of=copy_of)


class Volumes(WorkloadContext):
    def note_use(self) -> None:
        """A job that never got a node has written nothing, and is still free to go elsewhere."""
        txn = self.txn
        used = {(claim.cluster, claim.name) for claim in txn.volume_claims if claim.used}
        for child in self.placed():
            if not (names := claim_names(txn.base.uid, child.name, child.template)):
                continue
            # After a restore, the record may not know of them.
            if not child.keeps_claims and all(self._exists(child.cluster, n) for n in names):
                txn.put(child := replace(child, keeps_claims=True))
            report = self.report(child)
            ran = report and any(map(report.total, ("bound", "succeeded", "failed")))
            if child.keeps_claims and ran and any((child.cluster, n) not in used for n in names):
                txn.add_claims(child, used=True)

    def release(self) -> None:
        """Let a child go to other clusters once its data is out of reach."""
        txn = self.txn
        for position, claim in enumerate(txn.volume_claims):
            child = txn.children.get(claim.key)
            if claim.used and not (child and (child.issued or child.end)):
                why = self._why_lost(claim)
                if why and child:
                    text = f"claim {claim.name} is out of reach, since {why}; it gets an empty one"
                    txn.note("ClaimLost", text, child.name, warning=True)
                if why or not (child and self._is_wanted(claim, child)):
                    txn.volume_claims[position] = replace(claim, used=False)

    def expire(self) -> None:
        """`ttlSecondsAfterFinished` deletes a job, and in Volcano its claims with it."""
        txn, due = self.txn, []
        for claim in txn.volume_claims:
            child = txn.children.get(claim.key)
            group = self.workload.groups.get(child.group) if child else None
            ttl = group.ttl if group else None
            if child and child.end and ttl is not None and txn.due(child.end.at + ttl):
                due.append(claim)
        remove_claims(self, due)

    def _exists(self, cluster: str, name: str) -> bool:
        member = self.members.get(cluster)
        ref = Ref(CLAIM_KIND, self.workload.namespace, name)
        return member is not None and ref in (member.fixtures or ())

    def _why_lost(self, claim: VolumeClaim) -> str:
        member = self.members.get(claim.cluster)
        if member is None or member.spec.evicted:
            return f"{claim.cluster} was {'evicted' if member else 'removed'}"
        gone = member.ready and not self._exists(claim.cluster, claim.name)
        return f"someone deleted it in {claim.cluster}" if gone else ""

    def _is_wanted(self, claim: VolumeClaim, child: Child) -> bool:
        if child.stage is not Stage.WAITING or not (group := self.workload.groups.get(child.group)):
            return True
        template = self.local(group, child.index, claim.cluster, child.share)
        return not template or claim.name in claim_names(self.workload.uid, child.name, template)
