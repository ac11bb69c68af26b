"""Keeps the objects that children need in the member, and clears ours away after them."""

import itertools
from dataclasses import dataclass, field

import orjson

from hyperfed import marks
from hyperfed.jsontypes import Json
from hyperfed_agent.core import ownership
from hyperfed_agent.core.cluster import settling
from hyperfed_agent.core.cluster.apply import IN_PLACE, provide
from hyperfed_agent.core.model import Attempt, Ref, Support, Verdict, delayed, rejected
from hyperfed_agent.core.requests import Errand, Request
from hyperfed_agent.core.resources import DEPENDENCIES, NAMESPACE, PRIVATE, QUEUE
from hyperfed_agent.core.state.index import WATCH_LAG_SECONDS, Roster
from hyperfed_agent.core.workqueue import Retry


@dataclass(slots=True)
class _Wanted:
    manifest: bytes = field(repr=False)
    digest: str
    parent: Ref | None
    """What must exist first: its Namespace."""
    verdict: Verdict | None = None
    """From the last errand."""
    as_of: int = -1
    """The ticket at which the last errand began."""
    asked: int = 0
    """The ticket since which a verdict is wanted."""
    retry: Retry = field(default_factory=Retry)
    fresh_until: float = 0.0
    """Until when the member's admission may not know of it."""


class Dependencies:
    """The watch doesn't show a member's own ConfigMaps, and a refusal may have lapsed. So what the
    cache can't vouch for is read anew for each check or create. Tickets tell whether an answer is
    newer than the question, which lets many children share one."""

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._agenda = roster.agenda
        self._tickets = itertools.count(1)
        self.wanted: dict[Ref, _Wanted] = {}
        self.held: dict[Ref, Support] = {}
        self._claims: dict[Attempt, tuple[Ref, ...]] = {}
        self._users: dict[Ref, dict[Attempt, None]] = {}
        self._behind: dict[Ref, dict[Ref, None]] = {}
        self._deletions: dict[Ref, Retry] = {}

    def ticket(self) -> int:
        return next(self._tickets)

    def want(self, ref: Ref, manifest: bytes | None) -> None:
        known = self.wanted.get(ref)
        if (known.manifest if known else None) == manifest:
            return
        if manifest is None:
            del self.wanted[ref]
        else:
            obj = _parse(ref, manifest) or {}
            digest = ownership.annotations(obj).get(marks.HASH, "")
            home = NAMESPACE.at("", ref.namespace) if ref.namespace else None
            self.wanted[ref] = _Wanted(manifest, digest, home)
        for key in self._users.get(ref, ()):
            self._roster.children[key].probe_at = 0
        self._announce(ref)

    def held_changed(self, ref: Ref, new: Support | None) -> None:
        old = self.held.get(ref)
        if new:
            self.held[ref] = new
        else:
            del self.held[ref]
            self._deletions.pop(ref, None)
        if wanted := self.wanted.get(ref):
            wanted.asked = self.ticket()
            if new and (old is None or old.opening):
                wanted.fresh_until = self._agenda.now + settling.SECONDS
        self._announce(ref)

    def claim(self, key: Attempt, needs: tuple[Ref, ...]) -> None:
        """State all that this attempt uses or waits for."""
        before = self._claims.get(key, ())
        if before == needs:
            return
        for ref in dict.fromkeys(before):
            if ref not in needs:
                del self._users[ref][key]
                if not self._users[ref]:
                    del self._users[ref]
                    self._agenda.touch(ref)
        for ref in needs:
            self._users.setdefault(ref, {})[key] = None
        if needs:
            self._claims[key] = needs
        else:
            del self._claims[key]

    def ready(self, needs: tuple[Ref, ...], ticket: int) -> Verdict | None:
        """IN_PLACE, the first failure, or None until all are known. Claimants are woken."""
        verdicts = [self._verdict(ref, ticket) for ref in needs]
        if None in verdicts:
            return None
        failures = [(r, v) for r, v in zip(needs, verdicts, strict=True) if v != IN_PLACE]
        return min(failures, key=lambda f: f[0].type != NAMESPACE)[1] if failures else IN_PLACE

    def opening(self, needs: tuple[Ref, ...]) -> Verdict | None:
        """A Queue that is in place, and takes no job until its controller has opened it."""
        for ref in needs:
            held = self.held.get(ref)
            if ref.type == QUEUE and ref in self.wanted and (held is None or held.opening):
                return delayed("QueueNotOpen", f"waiting for {ref} to be Open")
        return None

    def too_new(self, needs: tuple[Ref, ...], refusal: Verdict) -> bool:
        """Whether the refusal is for want of one of these, which has only just come."""
        return any(
            self._agenda.now < wanted.fresh_until and settling.is_about(ref, refusal.message)
            for ref in needs
            if (wanted := self.wanted.get(ref))
        )

    def _verdict(self, ref: Ref, ticket: int) -> Verdict | None:
        wanted = self.wanted.get(ref)
        # What the hub doesn't send is the member's to have, and its admission will tell.
        if wanted is None or self._vouched(ref, wanted):
            return IN_PLACE
        if wanted.as_of > ticket:
            return wanted.verdict
        if wanted.asked < ticket:
            wanted.asked = ticket
            self._agenda.touch(ref)
        return None

    def _vouched(self, ref: Ref, wanted: _Wanted) -> bool:
        held = self.held.get(ref)
        if held is None:
            return False
        if not held.ours:
            # The cache has no content to compare.
            return ref.type not in PRIVATE
        return held.digest == wanted.digest and not held.deleting

    def reconcile(self, ref: Ref) -> None:
        if wanted := self.wanted.get(ref):
            self._keep(ref, wanted)
            return
        held = self.held.get(ref)
        if not held or not held.ours or held.deleting or ref.type == NAMESPACE:
            return
        if self._roster.in_touch and ref not in self._users:
            retry = self._deletions.setdefault(ref, Retry())
            if self._agenda.reached(ref, retry.due):
                self._agenda.start(ref, ref, self._delete(held, retry))

    def _keep(self, ref: Ref, wanted: _Wanted) -> None:
        if self._vouched(ref, wanted):
            return
        if wanted.as_of > wanted.asked and (
            wanted.verdict == IN_PLACE or not self._agenda.reached(ref, wanted.retry.due)
        ):
            return
        if not wanted.parent or (outcome := self._verdict(wanted.parent, wanted.asked)) == IN_PLACE:
            self._agenda.start(ref, ref, self._provide(ref, wanted))
        elif outcome is None:
            self._behind.setdefault(wanted.parent, {})[ref] = None
        else:
            self._conclude(ref, wanted, outcome, self.ticket())

    def _provide(self, ref: Ref, wanted: _Wanted) -> Errand[None]:
        began = self.ticket()
        if manifest := _parse(ref, wanted.manifest):
            verdict = yield from provide(
                ref, manifest, self._roster.cluster, self._roster.allowance
            )
        else:
            verdict = rejected("BadManifest", f"the agent can't use the hub's manifest of {ref}")
        if verdict == IN_PLACE and ref not in self.held:
            wanted.fresh_until = self._agenda.now + settling.SECONDS
        self._conclude(ref, wanted, verdict, began)

    def _conclude(self, ref: Ref, wanted: _Wanted, verdict: Verdict, began: int) -> None:
        wanted.verdict, wanted.as_of = verdict, began
        if verdict == IN_PLACE:
            wanted.retry = Retry()
        else:
            wanted.retry.later(self._agenda.now, 1, 60)
        self._announce(ref)

    def _delete(self, held: Support, retry: Retry) -> Errand[None]:
        yield Request("delete", held.ref, uid=held.uid)
        retry.later(self._agenda.now, WATCH_LAG_SECONDS, 60)

    def _announce(self, ref: Ref) -> None:
        self._agenda.touch(ref)
        for key in self._users.get(ref, ()):
            self._agenda.touch(key)
        for other in self._behind.pop(ref, ()):
            self._agenda.touch(other)


def _parse(ref: Ref, manifest: bytes) -> Json | None:
    try:
        obj = orjson.loads(manifest)
    except orjson.JSONDecodeError:
        return None
    known = DEPENDENCIES.get(ref.kind) == ref.type and isinstance(obj, dict)
    return obj if known and ownership.ref_of(ref, obj).name == ref.name else None
