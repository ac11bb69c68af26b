"""Stores the scheduler's decisions, each only if what it was decided on still stands."""

from collections.abc import Iterator

from hyperfed_hub.scheduler.scheduler import Change
from hyperfed_services.store import format as fmt
from hyperfed_services.store.etcd import Txn
from hyperfed_services.store.format import Stored
from hyperfed_services.store.indexer import Delta
from hyperfed_services.store.leadership import Leadership
from hyperfed_services.store.listers import Listers

RULES = fmt.key(fmt.GUARDS, fmt.RULE_WRITES)
"""Every write of a policy, a queue or a cluster also writes this key."""


class PlacementWriter:
    """The listers move on while a decision runs, so this remembers what the decision saw."""

    def __init__(self, listers: Listers, leadership: Leadership) -> None:
        self._listers, self._leadership = listers, leadership
        self._rules_revision = 0
        self.superseded: dict[str, Stored] = {}
        """The workloads edited or deleted since the decision began, as they were then."""

    def begin_decision(self) -> None:
        """Call this when the scheduler's state has all that the listers show."""
        self._rules_revision = self._listers.revision_of(RULES)
        self.superseded.clear()

    def note(self, delta: Delta) -> None:
        for old, _ in delta.objects:
            if old and old.workload:
                self.superseded.setdefault(old.uid, old)

    async def store(self, changes: list[Change]) -> bool:
        """Write the changes in order. False means that some may be missing."""
        for txn in self._transactions(changes):
            # The lease may have lapsed meanwhile. Failing now would only repeat the decision.
            await self._leadership.until_certain()
            # Sending a write that etcd is sure to refuse would cost a renewal of the leader key.
            if not (self._listers.shows(txn.expect) and await self._leadership.commit(txn)):
                return False
        return await self.delete_unused_templates({change.uid for change in changes})

    def _transactions(self, changes: list[Change]) -> Iterator[Txn]:
        listers = self._listers
        txn = Txn()
        for uid, placement in changes:
            expect = {RULES: self._rules_revision}
            if stored := self.superseded.get(uid) or listers.workloads.get(uid):
                expect[fmt.object_key(stored.kind, stored.name)] = stored.revision
            known = listers.templates.get(uid, {})
            writes: list[tuple[str, bytes | None, object]] = [
                (fmt.key(fmt.TEMPLATES, uid, new.digest), fmt.encode(new.manifest), new)
                for new in (set(placement.templates()) if placement else ())
                if new.digest not in known
            ]
            record = fmt.encode_placement(placement) if placement else None
            writes.append((fmt.key(fmt.PLACEMENTS, uid), record, placement))
            for key, value, source in writes:
                if not txn.has_room_for({key: value}):
                    yield txn
                    txn = Txn()
                txn.writes[key], txn.sources[key] = value, source
                txn.expect |= expect
        if txn.writes:
            yield txn

    async def delete_unused_templates(self, uids: set[str]) -> bool:
        txns = [Txn()]
        for uid in uids:
            placement = self._listers.placements.get(uid)
            used = {template.digest for template in placement.templates()} if placement else set()
            for digest in self._listers.templates.get(uid, {}).keys() - used:
                if not txns[-1].has_room_for({digest: None}):
                    txns.append(Txn())
                txns[-1].writes[fmt.key(fmt.TEMPLATES, uid, digest)] = None
        return all([await self._leadership.commit(txn) for txn in txns if txn.writes])
