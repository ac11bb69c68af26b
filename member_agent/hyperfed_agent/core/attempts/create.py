"""Creates an attempt's job in the member at most once, or checks by a dry run that it could.

A create that got no answer may still take effect, so the job is looked for before it is sent again.
"""

from collections import OrderedDict
from collections.abc import Collection

import orjson

from hyperfed import marks
from hyperfed.backoff import doubling
from hyperfed.jsontypes import Json
from hyperfed.v1 import member_pb2 as pb
from hyperfed_agent.core import ownership
from hyperfed_agent.core.attempts import owned_objects, volumes
from hyperfed_agent.core.cluster.dependencies import Dependencies
from hyperfed_agent.core.cluster.dry_runs import DryRuns
from hyperfed_agent.core.cluster.kueue_integrations import KueueIntegrations
from hyperfed_agent.core.kinds.kinds import read_job, runnable
from hyperfed_agent.core.model import Job, Order, Ref, Verdict, delayed, rejected
from hyperfed_agent.core.requests import Action, Request
from hyperfed_agent.core.state.child import Child
from hyperfed_agent.core.state.index import LISTING, WATCHED, AttemptIndex
from hyperfed_agent.core.state.lease import Lease
from hyperfed_agent.core.workqueue import Retry

UNSURE_SECONDS = 30
"""How long a create that got no answer may still take effect."""

_ACCEPTED = Verdict(pb.PRESENCE_ACCEPTED)
_NO_LEASE = delayed("NoLease", "waiting for the hub to renew the lease that its fence needs")
_UNSURE = delayed("CreateUnanswered", "a create got no answer, and may yet take effect")
_REFUSAL_MEMORY_SECONDS = 600


class Creator:
    def __init__(
        self,
        index: AttemptIndex,
        dependencies: Dependencies,
        lease: Lease,
        dry_runs: DryRuns,
        kueue: KueueIntegrations,
    ) -> None:
        self._lease, self._dry_runs, self._kueue = lease, dry_runs, kueue
        self._index = index
        self._workqueue = index.workqueue
        self._dependencies = dependencies
        # Refusals and the time of the last, by workload and child, oldest first.
        self._refusals: OrderedDict[tuple[str, str], tuple[int, float]] = OrderedDict()

    def reconcile(self, child: Child, order: Order) -> None:
        checking = order.intent == pb.INTENT_CHECK
        if not checking and not self._lease.admits(child.key, order.fence):
            child.verdict = _NO_LEASE
            if child.unsure_until is not None and self._workqueue.reached(
                child.key, child.retry.due
            ):
                self._workqueue.start(child.key, child.record.ref, self._search(child))
            return
        if child.unsure_until is not None and order.fence:
            self._lease.has_run_out(child.key, order.fence)  # Sets a timer for the expiry.
        # While we were out of touch, the hub may have given the work to another cluster.
        if not self._index.in_touch or (checking and child.verdict == _ACCEPTED):
            return
        if runnable(child.record.ref.type) and self._index.watch_state(child) == LISTING:
            return
        if obstacle := self._predecessor(child):
            child.verdict = obstacle
            return
        due = max(child.retry.due, child.dry_run_at if checking else 0)
        if not self._workqueue.reached(child.key, due):
            return
        if child.ticket is None:
            child.ticket = self._dependencies.ticket()
        ready = self._dependencies.ready(order.needs, child.ticket)
        if ready == _ACCEPTED and (wait := self._dependencies.opening(order.needs)):
            child.verdict = wait
        elif ready is not None:
            self._workqueue.start(child.key, child.record.ref, self._create(child, order, ready))

    def _search(self, child: Child) -> Action[None]:
        """Look for the job of an unanswered create, since it has to be fenced if it exists."""
        asked_at = self._workqueue.now
        unclear = yield from self._look(child)
        child.retry.later(self._workqueue.now, limit=2)
        if not unclear and asked_at >= (child.unsure_until or 0):
            child.unsure_until = None

    def _predecessor(self, child: Child) -> Verdict | None:
        """A reason to wait, if an earlier job of this name or its pods are still going away."""
        ref = child.record.ref
        if holder := self._index.jobs.get(ref):
            verdict = self._held_by(holder)
            return None if verdict.refuses else verdict
        if job_pods := self._index.pods_under_name(ref):
            return delayed(
                "PodsRemain", f"waiting for {job_pods.describe()} of an earlier job to go"
            )
        if not self._workqueue.reached(child.key, self._index.name_reuse.safe_at(ref)):
            return delayed("NameInUse", f"waiting for Volcano to forget an earlier {ref}")
        return None

    def _held_by(self, holder: Job) -> Verdict:
        owner = self._index.owner_of(holder)
        if owner and (owner.order or holder.deleted_at):
            return delayed("NameInUse", f"waiting for an earlier attempt, {holder.ref}, to go")
        whose = "that the hub doesn't know" if owner else "that hyperfed didn't create"
        return Verdict(pb.PRESENCE_NAME_TAKEN, "NameTaken", f"there is a {holder.ref} {whose}")

    def _create(self, child: Child, order: Order, needs: Verdict) -> Action[None]:
        verdict = yield from self._try(child, order, needs)
        child.ticket = None
        if child.lives:
            self._refusals.pop(child.key[:2], None)
        if verdict is None or child.order != order or not child.needs_create:
            return
        if (
            verdict.refuses
            and needs == _ACCEPTED
            and self._dependencies.too_new(order.needs, verdict)
        ):
            verdict = delayed("DependencyNotReady", verdict.message)
        child.verdict = verdict
        if verdict.refuses:
            child.dry_run_at, child.retry = self._back_off(child), Retry()
            if order.intent == pb.INTENT_CREATE:
                self._index.save(child, child.record._replace(refusal=verdict))
        elif verdict != _ACCEPTED:
            child.retry.later(self._workqueue.now)

    def _try(self, child: Child, order: Order, needs: Verdict) -> Action[Verdict | None]:
        ref = child.record.ref
        if not runnable(ref.type):
            return rejected("UnknownKind", f"this agent can't run {ref.api_version} {ref.kind}")
        if (watch_state := self._index.watch_state(child)) != WATCHED:
            return (yield from self._unwatched(child, watch_state))
        # Admission comes before the check of the name, so a repeated create could be refused
        # although the first one went through.
        if child.unsure_until is not None or ref in self._index.jobs:
            if held := (yield from self._look(child)):
                # The holder may go, and a create that got no answer may still take its place.
                unsure = held.refuses and self._workqueue.now < (child.unsure_until or 0)
                return delayed(*held[1:]) if unsure else held
            if child.order != order or not child.needs_create or not self._index.in_touch:
                return None
            if obstacle := self._predecessor(child):
                return obstacle
        # Two creates in flight could both succeed, with a deletion in between.
        if self._workqueue.now < (child.unsure_until or 0):
            return child.verdict if child.verdict and child.verdict != _NO_LEASE else _UNSURE
        # Only now, since an agent with wider limits may have created it.
        if denial := self._index.denial(ref):
            return rejected("NotAllowed", denial)
        if needs != _ACCEPTED:
            return needs
        return (yield from self._submit(child, order))

    def _obstacle(self, ref: Ref, order: Order, manifest: Json) -> Action[Verdict | None]:
        """Why the job mustn't be created, although the API server might take it."""
        if denial := self._index.allowance.privilege_refusal(manifest):
            return rejected("NotAllowed", denial)
        return (
            (yield from self._dry_runs.obstacle(order.pods))
            or (yield from self._dry_runs.dropped_field(ref, manifest))
            or (yield from self._kueue.obstacle(ref, manifest))
        )

    def _submit(self, child: Child, order: Order) -> Action[Verdict | None]:
        """Create the owned objects and then the job, so no pod is scheduled outside its gang."""
        ref = child.record.ref
        if (manifest := self._manifest(child, order)) is None:
            return rejected("BadManifest", f"the hub's manifest isn't a marked {ref}")
        if (owned := owned_objects.parse(self._index.cluster, child, order)) is None:
            return rejected("BadManifest", f"an object sent with {ref} isn't a PodGroup")
        dry = order.intent == pb.INTENT_CHECK
        if obstacle := (yield from self._obstacle(ref, order, manifest)):
            return obstacle
        if child.order != order or not child.needs_create or not self._index.in_touch:
            return None
        if obstacle := (yield from owned_objects.provide(self._index, child, owned, dry)):
            return obstacle
        if obstacle := (yield from volumes.provide(self._index, child, order, dry)):
            return obstacle
        still_wanted = child.order == order and child.needs_create and self._index.in_touch
        if (owned or order.volume_claims) and not still_wanted:
            return None
        if not dry and not self._lease.admits(child.key, order.fence):
            return _NO_LEASE
        if child.label:
            _stamp(manifest, ref.type, owned)
        return (yield from self._send(child, manifest, dry))

    def _unwatched(self, child: Child, watch_state: Verdict) -> Action[Verdict | None]:
        """Handle a kind that isn't watched: create nothing, but find a job that already exists."""
        if not watch_state.refuses:
            return watch_state
        ref = child.record.ref
        reply = yield Request("get", ref)
        if reply.ok:
            holder = read_job(self._index.cluster, ref.type, reply.body)
            if self._index.owner_of(holder) is child:
                self._index.found(child, holder)
                return None
        sure = (reply.ok or reply.status in (403, 404)) and child.unsure_until is None
        return watch_state if sure else delayed(*watch_state[1:])

    def _send(self, child: Child, manifest: Json, dry: bool) -> Action[Verdict | None]:
        ref = child.record.ref
        reply = yield Request("dry-run" if dry else "create", ref, manifest)
        if reply.ok and dry:
            return _ACCEPTED
        if reply.ok:
            self._index.found(child, read_job(self._index.cluster, ref.type, reply.body))
            return None
        verdict = reply.verdict(ref)
        if reply.status == 409:
            return (yield from self._look(child)) or verdict
        if not dry and not verdict.refuses:
            unanswered = reply.status in (0, 502, 504)
            until = self._workqueue.now + (UNSURE_SECONDS if unanswered else 0)
            child.unsure_until = max(until, child.unsure_until or 0)
        return verdict

    def _look(self, child: Child) -> Action[Verdict | None]:
        """Read the job's name. Record our own job, or return why another's blocks the name."""
        ref = child.record.ref
        reply = yield Request("get", ref)
        if reply.missing:
            return None
        if not reply.ok:
            return delayed(*reply.verdict(ref)[1:])
        holder = read_job(self._index.cluster, ref.type, reply.body)
        if self._index.owner_of(holder) is not child:
            return self._held_by(holder)
        self._index.found(child, holder)
        return None

    def _manifest(self, child: Child, order: Order) -> Json | None:
        """Parse the order's manifest. None if it lacks the marks by which we would find the job."""
        try:
            manifest = orjson.loads(order.manifest)
        except orjson.JSONDecodeError:
            return None
        ref = child.record.ref
        if not isinstance(manifest, dict) or ownership.ref_of(ref, manifest).name != ref.name:
            return None
        marked = ownership.attempt_of(manifest, ref, self._index.cluster)
        if marked != child.key:
            return None
        annotations = ownership.annotations(manifest)
        if order.fence:
            annotations[marks.FENCE] = ownership.fence_text(order.fence)
        else:
            annotations.pop(marks.FENCE, None)
        return manifest

    def _back_off(self, child: Child) -> float:
        """Count a refusal, and return when to try again.

        A new attempt inherits the count. Otherwise a member that passes dry runs and refuses
        creates would be asked without a pause.
        """
        now, refusals = self._workqueue.now, self._refusals
        while refusals and next(iter(refusals.values()))[1] < now - _REFUSAL_MEMORY_SECONDS:
            refusals.popitem(last=False)
        count = refusals.pop(child.key[:2], (0, now))[0] + 1
        refusals[child.key[:2]] = (count, now)
        return now + doubling(count, 1, 60)


def _stamp(manifest: Json, kind: Ref, owned: Collection[Ref]) -> None:
    """Add the marks by which an agent without a journal finds the job and its owned objects."""
    manifest["metadata"]["labels"][marks.TYPE] = ownership.type_label(kind)
    if owned:
        ownership.annotations(manifest)[marks.COMPANIONS] = ownership.owned_objects_text(owned)
