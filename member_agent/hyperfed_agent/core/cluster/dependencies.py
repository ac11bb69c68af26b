"""Keeps the objects that jobs need in the member, and deletes ours once no job needs them."""

import itertools
from dataclasses import dataclass, field

import orjson

from hyperfed import marks
from hyperfed.allowance import Allowance
from hyperfed.jsontypes import Json
from hyperfed.v1 import member_pb2 as pb
from hyperfed_agent.core import ownership
from hyperfed_agent.core.cluster import services, settling
from hyperfed_agent.core.cluster.apply import IN_PLACE, provide
from hyperfed_agent.core.model import Attempt, Cause, ObjectInfo, Ref, Verdict, delayed, rejected
from hyperfed_agent.core.requests import Action, Request
from hyperfed_agent.core.resources import CLAIM, DEPENDENCIES, NAMESPACE, QUEUE, SERVICE, SHARED
from hyperfed_agent.core.state.index import WATCH_LAG_SECONDS, AttemptIndex
from hyperfed_agent.core.workqueue import Retry

_LOOK_AGAIN_SECONDS = 60
_NEVER_UNUSED = (NAMESPACE, CLAIM)
"""These may hold data that no job names. Only a tombstone deletes a claim."""


@dataclass(slots=True)
class _Desired:
    manifest: bytes = field(repr=False)
    digest: str
    parent: Ref | None
    """Its Namespace, which must exist first."""
    verdict: Verdict | None = None
    """The result of the last action."""
    as_of: int = -1
    """The ticket at which the last action began."""
    asked: int = 0
    """The ticket of the latest request for a verdict."""
    retry: Retry = field(default_factory=Retry)
    fresh_until: float = 0.0
    """Until when the member's admission plugins may not have seen it."""


class Dependencies:
    """Tracks the dependencies that the hub has sent, and the attempts that use them.

    The watch doesn't show a member's own ConfigMaps, and a refusal may no longer apply. So whatever
    the cache can't confirm is read again for each check or create. A ticket is a sequence number
    that shows whether a read began after it was asked for, which lets many jobs share one read.
    """

    def __init__(self, index: AttemptIndex) -> None:
        self._index = index
        self._workqueue = index.workqueue
        self._tickets = itertools.count(1)
        self.desired: dict[Ref, _Desired] = {}
        self.cached: dict[Ref, ObjectInfo] = {}
        self._needs: dict[Attempt, tuple[Ref, ...]] = {}
        self._users: dict[Ref, dict[Attempt, None]] = {}
        self._blocked_by: dict[Ref, dict[Ref, None]] = {}
        self._deletions: dict[Ref, Retry] = {}

    def ticket(self) -> int:
        return next(self._tickets)

    def set_desired(self, ref: Ref, manifest: bytes | None) -> None:
        known = self.desired.get(ref)
        if (known.manifest if known else None) == manifest:
            return
        if manifest is None:
            del self.desired[ref]
        else:
            obj = _parse(ref, manifest, self._index.allowance) or {}
            digest = ownership.annotations(obj).get(marks.HASH, "")
            home = NAMESPACE.at("", ref.namespace) if ref.namespace else None
            self.desired[ref] = _Desired(manifest, digest, home)
        for key in self._users.get(ref, ()):
            self._index.children[key].dry_run_at = 0
        self._announce(ref)

    def cache_changed(self, ref: Ref, new: ObjectInfo | None) -> None:
        old = self.cached.get(ref)
        if new:
            self.cached[ref] = new
        else:
            del self.cached[ref]
            self._deletions.pop(ref, None)
        if desired := self.desired.get(ref):
            desired.asked = self.ticket()
            if new and (old is None or old.opening):
                desired.fresh_until = self._workqueue.now + settling.SECONDS
        self._announce(ref)

    def set_needs(self, key: Attempt, needs: tuple[Ref, ...]) -> None:
        """Replace the list of dependencies that this attempt uses or waits for."""
        before = self._needs.get(key, ())
        if before == needs:
            return
        for ref in dict.fromkeys(before):
            if ref not in needs:
                del self._users[ref][key]
                if not self._users[ref]:
                    del self._users[ref]
                    self._workqueue.touch(ref)
        for ref in needs:
            self._users.setdefault(ref, {})[key] = None
        if needs:
            self._needs[key] = needs
        else:
            del self._needs[key]

    def ready(self, needs: tuple[Ref, ...], ticket: int) -> Verdict | None:
        """IN_PLACE, the first failure, or None until all are known, which queues the attempt."""
        verdicts = [self._verdict(ref, ticket) for ref in needs]
        if None in verdicts:
            return None
        failures = [(r, v) for r, v in zip(needs, verdicts, strict=True) if v != IN_PLACE]
        return min(failures, key=lambda f: f[0].type != NAMESPACE)[1] if failures else IN_PLACE

    def missing_service(self, needs: tuple[Ref, ...]) -> Cause | None:
        """Why a Service that came after its job isn't in place. The job runs on without it."""
        for ref in needs:
            desired = self.desired.get(ref) if ref.type == SERVICE else None
            failed = desired and not self._is_current(ref, desired) and desired.verdict
            if failed and failed.refuses:
                return Cause("ServiceRefused", failed.message)
        return None

    def opening(self, needs: tuple[Ref, ...]) -> Verdict | None:
        """A reason to wait, if a Queue exists but its controller hasn't opened it yet."""
        for ref in needs:
            cached = self.cached.get(ref)
            if ref.type == QUEUE and ref in self.desired and (cached is None or cached.opening):
                return delayed("QueueNotOpen", f"waiting for {ref} to be Open")
        return None

    def too_new(self, needs: tuple[Ref, ...], refusal: Verdict) -> bool:
        """Whether the refusal only says that one of these, which was just created, is missing."""
        return any(
            self._workqueue.now < desired.fresh_until and settling.is_about(ref, refusal.message)
            for ref in needs
            if (desired := self.desired.get(ref))
        )

    def _verdict(self, ref: Ref, ticket: int) -> Verdict | None:
        desired = self.desired.get(ref)
        # If the hub doesn't send it, the member must have it. Admission will say if it doesn't.
        if desired is None or self._is_current(ref, desired):
            return IN_PLACE
        if desired.as_of > ticket:
            return desired.verdict
        if desired.asked < ticket:
            desired.asked = ticket
            self._workqueue.touch(ref)
        return None

    def _is_current(self, ref: Ref, desired: _Desired) -> bool:
        cached = self.cached.get(ref)
        if cached is None:
            return False
        if not cached.ours:
            # The cache has no content to compare.
            return ref.type in SHARED
        return cached.digest == desired.digest and not cached.deleting

    def reconcile(self, ref: Ref) -> None:
        if desired := self.desired.get(ref):
            self._keep(ref, desired)
            return
        cached = self.cached.get(ref)
        if not cached or not cached.ours or cached.deleting or ref.type in _NEVER_UNUSED:
            return
        if self._index.in_touch and ref not in self._users:
            retry = self._deletions.setdefault(ref, Retry())
            if ref.type == SERVICE and self._has_stray(ref.namespace):
                retry.due = self._workqueue.now + _LOOK_AGAIN_SECONDS
            if self._workqueue.reached(ref, retry.due):
                self._workqueue.start(ref, ref, self._delete(cached, retry))

    def _has_stray(self, namespace: str) -> bool:
        """Whether a job runs there that the hub has forgotten. Its marks name no Services."""
        return any(
            child.lives and not (child.order or child.record.ended)
            for child in self._index.children.values()
            if child.record.ref.namespace == namespace
        )

    def _keep(self, ref: Ref, desired: _Desired) -> None:
        if self._is_current(ref, desired):
            return
        if desired.as_of > desired.asked and (
            desired.verdict == IN_PLACE or not self._workqueue.reached(ref, desired.retry.due)
        ):
            return
        if (
            not desired.parent
            or (outcome := self._verdict(desired.parent, desired.asked)) == IN_PLACE
        ):
            self._workqueue.start(ref, ref, self._provide(ref, desired))
        elif outcome is None:
            self._blocked_by.setdefault(desired.parent, {})[ref] = None
        else:
            self._conclude(ref, desired, outcome, self.ticket())

    def _provide(self, ref: Ref, desired: _Desired) -> Action[None]:
        began, index = self.ticket(), self._index
        if ref.type == CLAIM and self._is_being_removed(ref):
            # Or a job would start on the old data, and lose what it writes.
            verdict = delayed("Terminating", f"waiting for the earlier {ref} to go")
        elif manifest := _parse(ref, desired.manifest, index.allowance):
            users = (index.children[key] for key in self._users.get(ref, ()))
            in_use = any(child.lives for child in users)
            verdict = yield from provide(
                ref, manifest, index.cluster, index.allowance, in_use=in_use
            )
        else:
            verdict = rejected("BadManifest", f"the agent can't use the hub's manifest of {ref}")
        if verdict == IN_PLACE and ref not in self.cached:
            desired.fresh_until = self._workqueue.now + settling.SECONDS
        self._conclude(ref, desired, verdict, began)

    def _is_being_removed(self, ref: Ref) -> bool:
        return any(
            child.record.ref == ref and child.intent == pb.INTENT_REMOVE and not child.record.gone
            for child in self._index.children.values()
        )

    def _conclude(self, ref: Ref, desired: _Desired, verdict: Verdict, began: int) -> None:
        desired.verdict, desired.as_of = verdict, began
        if verdict == IN_PLACE:
            desired.retry = Retry()
        else:
            desired.retry.later(self._workqueue.now, 1, 60)
        self._announce(ref)

    def _delete(self, cached: ObjectInfo, retry: Retry) -> Action[None]:
        yield Request("delete", cached.ref, uid=cached.uid)
        retry.later(self._workqueue.now, WATCH_LAG_SECONDS, 60)

    def _announce(self, ref: Ref) -> None:
        self._workqueue.touch(ref)
        for key in self._users.get(ref, ()):
            self._workqueue.touch(key)
        for other in self._blocked_by.pop(ref, ()):
            self._workqueue.touch(other)


def _parse(ref: Ref, manifest: bytes, allowance: Allowance) -> Json | None:
    try:
        obj = orjson.loads(manifest)
    except orjson.JSONDecodeError:
        return None
    known = DEPENDENCIES.get(ref.kind) == ref.type and isinstance(obj, dict)
    if not known or ownership.ref_of(ref, obj).name != ref.name:
        return None
    try:
        return services.confined(obj, allowance) if ref.type == SERVICE else dict(obj)
    except (AttributeError, KeyError, TypeError, ValueError):
        return None
