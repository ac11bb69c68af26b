"""Dry-runs a job's pods before the job is created, and caches the results by pod shape.

A cached success lets a job be created at once, and is refreshed in the background. A cached refusal
is checked again before it stops a job. If a success was out of date, the job lacks pods or nodes,
and `explain` finds out why. A refusal or a change by admission is reported to the hub, and is
checked again for as long as it lasts.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from hyperfed import admission
from hyperfed.admission import PODS_CHANGED, PODS_REFUSED, read_change
from hyperfed.jsontypes import Json
from hyperfed.kinds.samples import namespace_of
from hyperfed.quantity import is_extended
from hyperfed.v1 import member_pb2 as pb
from hyperfed_agent.core.cluster import pod_admission, resource_quotas
from hyperfed_agent.core.cluster.pod_admission import Outcome
from hyperfed_agent.core.model import Ref, Sample, Verdict, rejected
from hyperfed_agent.core.outbox import Outbox
from hyperfed_agent.core.requests import Action, Request
from hyperfed_agent.core.resources import NAMESPACE, POD, RESOURCE_QUOTA
from hyperfed_agent.core.state.index import AttemptIndex
from hyperfed_agent.core.workqueue import Retry

KEEP_SECONDS = 3600
"""How long a result is kept after its shape was last used."""
STALE_SECONDS = 60
_JUST_NOW_SECONDS = 0.5
_PLUGIN_SECONDS = 300
_NAMESPACES_AT_ONCE = 3
_SHAPE = re.compile(r"[a-z0-9-]{1,63}/\w{1,64}", re.ASCII)
_PLUGIN = POD
"""The work queue's subject for detecting the ExtendedResourceToleration plugin."""
_BATCH_JOB = Ref("batch/v1", "Job")
_UNGATED = {"template", "parallelism", "completions", "completionMode", "backoffLimit", "suspend"}


@dataclass(slots=True)
class _Entry:
    manifest: bytes = field(repr=False)
    outcome: Outcome = field(default_factory=Outcome)
    checked_at: float = -math.inf
    used_at: float = 0.0
    asked: bool = False
    """The hub waits for the answer."""
    retry: Retry = field(default_factory=Retry)


def _subject(shape: str) -> Ref:
    return POD.at(*shape.split("/"))


class DryRuns:
    def __init__(self, index: AttemptIndex, outbox: Outbox) -> None:
        self._index, self._workqueue, self._outbox = index, index.workqueue, outbox
        self._entries: dict[str, _Entry] = {}
        self._quotas: dict[str, list[resource_quotas.Quota]] = {}
        self._kept_fields: set[str] = set()
        self._home = "default"
        """A namespace in which a dry run is likely to pass."""
        self._plugin: Retry | None = None
        """None until something suggests that ExtendedResourceToleration matters."""
        self.plugins: list[str] = []

    def _allowed(self, namespace: str) -> bool:
        return not self._index.allowance.namespace_refusal(namespace)

    def _use(self, samples: Iterable[Sample]) -> list[tuple[Sample, _Entry]]:
        used = []
        for sample in samples:
            if _SHAPE.fullmatch(sample.shape) and self._allowed(namespace_of(sample.shape)):
                entry = self._entries.setdefault(sample.shape, _Entry(sample.manifest))
                entry.used_at = self._workqueue.now
                used.append((sample, entry))
        return used

    def _run(self, shape: str, entry: _Entry) -> Action[None]:
        if entry.outcome.provisional or self._workqueue.now - entry.checked_at >= _JUST_NOW_SECONDS:
            outcome = yield from pod_admission.try_pod(
                namespace_of(shape),
                entry.manifest,
                stand_in=self._home if self._allowed(self._home) else "",
                extended_tolerated=bool(self.plugins),
            )
            self._record(shape, entry, outcome)
        entry.asked = False

    def _record(self, shape: str, entry: _Entry, outcome: Outcome) -> None:
        known = entry.outcome
        if outcome.change is None:
            # A quota that is used up, or an API server that is away, says nothing of these.
            if outcome.refusal or outcome.provisional:
                outcome = outcome._replace(change=known.change, usage=known.usage)
        elif not outcome.provisional:
            self._home = namespace_of(shape)
        lasting = outcome.refusal and outcome.refusal.reason == PODS_REFUSED
        refusal = outcome.refusal.message if outcome.refusal and lasting else ""
        report = pb.PodAdmission(shape=shape, change=outcome.change or "", refusal=refusal)
        if report != self._outbox.admissions.current.get(shape):
            entry.retry = Retry()
        entry.outcome, entry.checked_at = outcome, self._workqueue.now
        entry.retry.later(self._workqueue.now, 2, STALE_SECONDS)
        self._outbox.admissions.put(shape, report if outcome.change or refusal else None)
        self._workqueue.touch(_subject(shape))
        tolerations = read_change(outcome.change or "").rules.tolerations
        self.taints_seen(item.key for item in tolerations)

    def obstacle(self, samples: Sequence[Sample]) -> Action[Verdict | None]:
        """Why a job with these pods isn't to be created. It asks nothing about a known shape."""
        used, known = self._use(samples), True
        for sample, entry in used:
            outcome = entry.outcome
            unsure = entry.checked_at == -math.inf or outcome.provisional
            if unsure or outcome.refusal or _change(sample, outcome):
                known = False
                yield from self._run(sample.shape, entry)
            elif self._workqueue.now - entry.checked_at > STALE_SECONDS:
                self._workqueue.touch(_subject(sample.shape))
        if refusal := _refusal(used):
            return refusal
        changes = (_change(sample, entry.outcome) for sample, entry in used)
        return next(filter(None, changes), None) or (yield from self._shortage(used, cached=known))

    def explain(
        self, samples: Sequence[Sample], *, short: bool, none: bool
    ) -> Action[tuple[Verdict | None, str]]:
        """For a job that hasn't started, return what certainly stops it and what else might.

        `short` means that it has too few pods, and `none` that it has no pods at all.
        """
        used = self._use(samples)
        for sample, entry in used:
            yield from self._run(sample.shape, entry)
        changes = filter(None, (_change(sample, entry.outcome) for sample, entry in used))
        if not short:
            return next(changes, None), ""
        # The quota has been charged for the pods that exist, which the watch may not show yet.
        shortage = yield from self._shortage(used, cached=False)
        objection = next((e.outcome.objection for _, e in used if e.outcome.objection), "")
        return _refusal(used) or (shortage if none else None) or next(changes, None), objection

    def _shortage(
        self, used: list[tuple[Sample, _Entry]], *, cached: bool
    ) -> Action[Verdict | None]:
        pods, wanted = sum(sample.gang_size for sample, _ in used), Counter[str]()
        for sample, entry in used:
            wanted.update({key: n * sample.gang_size for key, n in entry.outcome.usage.items()})
        if pods < 2 or not wanted:
            return None
        namespace = namespace_of(used[0][0].shape)
        known = self._quotas.get(namespace) if cached else None
        if known is not None and not resource_quotas.shortage(known, pods, wanted):
            return None
        return resource_quotas.shortage((yield from self._read_quotas(namespace)), pods, wanted)

    def _read_quotas(self, namespace: str) -> Action[list[resource_quotas.Quota]]:
        reply = yield Request("list", RESOURCE_QUOTA.at(namespace), params={})
        items = (reply.body.get("items") or ()) if reply.ok else ()
        quotas = self._quotas[namespace] = resource_quotas.read_quotas(items)
        return quotas

    def dropped_field(self, ref: Ref, manifest: Json) -> Action[Verdict | None]:
        """Refuse a batch Job that loses a field to a feature gate. Strict validation misses it."""
        spec = manifest.get("spec") if ref.type == _BATCH_JOB else None
        if not isinstance(spec, dict):
            return None
        given = {name for name, value in spec.items() if value} - _UNGATED
        if not (fields := sorted(given - self._kept_fields)):
            return None
        reply = yield Request("dry-run", ref, manifest)
        if not reply.ok:
            return None
        self._kept_fields.update(given.intersection(reply.body["spec"]))
        return pod_admission.dropped(spec, reply.body["spec"], fields)

    def ask(self, samples: Iterable[Sample]) -> None:
        for sample, entry in self._use(samples):
            entry.asked = True
            self._workqueue.touch(_subject(sample.shape))

    def answer(self, shapes: Sequence[str]) -> list[str] | None:
        """Those of the shapes that are reported, or None while any is being asked about."""
        if any(shape in self._entries and self._entries[shape].asked for shape in shapes):
            return None
        return [shape for shape in shapes if shape in self._outbox.admissions.current]

    def taints_seen(self, keys: Iterable[str]) -> None:
        if self._plugin is None and any(map(is_extended, keys)):
            self._plugin = Retry()
            self._workqueue.touch(_PLUGIN)

    def reconcile(self, subject: Ref) -> None:
        workqueue, shape = self._workqueue, f"{subject.namespace}/{subject.name}"
        if subject == _PLUGIN:
            if self._plugin and workqueue.reached(subject, self._plugin.due):
                workqueue.start(subject, subject, self._find_plugin(self._plugin))
        elif not (entry := self._entries.get(shape)):
            return
        elif entry.asked:
            workqueue.start(subject, subject, self._run(shape, entry))
        elif workqueue.reached(subject, entry.used_at + KEEP_SECONDS):
            del self._entries[shape]
            self._quotas.pop(subject.namespace, None)
            self._outbox.admissions.put(shape, None)
        elif entry.used_at > entry.checked_at + STALE_SECONDS or (
            shape in self._outbox.admissions.current and workqueue.reached(subject, entry.retry.due)
        ):
            workqueue.start_reading(subject, self._renew(shape, entry))

    def _renew(self, shape: str, entry: _Entry) -> Action[None]:
        stale = entry.used_at > entry.checked_at + STALE_SECONDS
        yield from self._run(shape, entry)
        if stale and namespace_of(shape) in self._quotas:
            yield from self._read_quotas(namespace_of(shape))

    def _find_plugin(self, retry: Retry) -> Action[None]:
        fixtures = self._outbox.fixtures.current
        names = sorted(r.name for r in fixtures if r.type == NAMESPACE and self._allowed(r.name))
        start = retry.failures * _NAMESPACES_AT_ONCE % max(len(names), 1)
        turn = (names[start:] + names[:start])[:_NAMESPACES_AT_ONCE]
        for name in dict.fromkeys([self._home] * (self._home in names) + turn):
            if (found := (yield from pod_admission.tolerates_extended(name))) is not None:
                self._home, self.plugins = name, [admission.EXTENDED_RESOURCE_TOLERATION] * found
                self.publish(self._outbox.member)
                retry.failures, retry.due = 0, self._workqueue.now + _PLUGIN_SECONDS
                return
        retry.later(self._workqueue.now, 1, _PLUGIN_SECONDS)

    def publish(self, member: pb.MemberInfo) -> None:
        """Queue the member's description for the hub, with the admission plugins found so far."""
        told = self._outbox.member = pb.MemberInfo()
        told.CopyFrom(member)
        told.admission[:] = self.plugins


def _refusal(used: list[tuple[Sample, _Entry]]) -> Verdict | None:
    for sample, entry in used:
        if refusal := entry.outcome.refusal:
            return rejected(refusal.reason, f"pods of task {sample.task}: {refusal.message}")
    return None


def _change(sample: Sample, outcome: Outcome) -> Verdict | None:
    """A refusal, if admission changes the pods so they may not fit where the hub put them."""
    real = read_change(outcome.change or "")
    if outcome.change is None or read_change(sample.assumed).allows_for(real):
        return None
    return rejected(PODS_CHANGED, f"admission adds {real} to each pod of task {sample.task}")
