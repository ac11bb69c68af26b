"""Finds out by a dry run whether Kueue manages a job's kind in the job's namespace.

That is set in Kueue's configuration file, which the agent can't read. If Kueue doesn't, the label
would have no effect: the job would start unqueued, and without a gang scheduler. The agent then
refuses it and tells the hub, which places the job as in a cluster without Kueue.
"""

import orjson

from hyperfed.jsontypes import Json
from hyperfed.kinds.parts import value_at
from hyperfed.kinds.paths import with_value
from hyperfed.kinds.samples import NAME
from hyperfed.kueue import fixtures
from hyperfed.kueue.children import submission_of
from hyperfed.v1 import member_pb2 as pb
from hyperfed_agent.core.model import Ref, Verdict, rejected
from hyperfed_agent.core.outbox import Outbox
from hyperfed_agent.core.requests import Action, Request
from hyperfed_agent.core.workqueue import WorkQueue

UNMANAGED = Ref(fixtures.GROUP, fixtures.UNMANAGED)
"""The type of the fixtures, and of the work queue's subjects for checking them again."""

_VALID_SECONDS = 60
_SUSPENDS = (("spec", "suspend"), ("spec", "runPolicy", "suspend"))
_GATES_PODS = b'"kueue.x-k8s.io/pod-suspending-parent"'
"""Kueue marks the pod templates of a kind that can't be suspended, such as a Deployment."""


class KueueIntegrations:
    def __init__(self, workqueue: WorkQueue, outbox: Outbox) -> None:
        self._workqueue, self._fixtures = workqueue, outbox.fixtures
        self._checked_at: dict[Ref, float] = {}
        self._unmanaged: dict[Ref, tuple[Ref, Json]] = {}
        """Each with the job that showed it, to try again."""

    def obstacle(self, ref: Ref, manifest: Json) -> Action[Verdict | None]:
        """Refuse a job that the hub has labelled for Kueue, if Kueue would leave it alone."""
        if not submission_of(manifest["metadata"]):
            return None
        subject = UNMANAGED.at(ref.namespace, f"{ref.api_version}/{ref.kind}")
        known = self._checked_at.get(subject)
        if known is None or self._workqueue.now >= known + _VALID_SECONDS:
            yield from self._check(subject, ref, manifest)
        if subject not in self._unmanaged:
            return None
        message = f"its Kueue doesn't manage the kind {ref.kind} in namespace {ref.namespace}"
        return rejected("NotUnderKueue", message)

    def reconcile(self, subject: Ref) -> None:
        if subject in self._unmanaged and self._workqueue.reached(
            subject, self._checked_at[subject] + _VALID_SECONDS
        ):
            self._workqueue.start_reading(subject, self._check(subject, *self._unmanaged[subject]))

    def _check(self, subject: Ref, ref: Ref, manifest: Json) -> Action[None]:
        # Under another name, since the job itself may exist by the next check.
        sample = with_value(manifest, ("metadata", "name"), NAME)
        reply = yield Request("dry-run", ref.at(ref.namespace, NAME), sample)
        self._unmanaged.pop(subject, None)
        self._checked_at.pop(subject, None)
        fixture = None
        if reply.ok:
            self._checked_at[subject] = self._workqueue.now
            suspended = any(value_at(reply.body, path) is True for path in _SUSPENDS)
            if not (suspended or _GATES_PODS in orjson.dumps(reply.body)):
                self._unmanaged[subject] = ref, sample
                fixture = pb.Fixture(object=subject.to_proto())
                self._workqueue.touch(subject)
        self._fixtures.put(subject, fixture)
