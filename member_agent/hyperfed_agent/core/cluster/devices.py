"""Reports the member's DRA devices, which of them are allocated, and the claims that jobs can name.

Devices go to the hub as resources of their nodes, which `hyperfed.dra.inventory` describes.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from hyperfed.dra.claims import LONGEST_CLAIMS, content_of
from hyperfed.dra.identity import selectors_in
from hyperfed.dra.inventory import INVENTORY
from hyperfed.dra.objects import DeviceId, allocated_devices
from hyperfed.dra.tracker import DeviceTracker
from hyperfed.jsontypes import Json
from hyperfed.v1 import member_pb2 as pb
from hyperfed_agent.core import ownership
from hyperfed_agent.core.cluster.nodes import NodeReporter
from hyperfed_agent.core.model import ObjectInfo, Pod, Ref
from hyperfed_agent.core.state.index import AttemptIndex
from hyperfed_agent.core.state.pod_index import JobPods

_INVENTORY = Ref("resource.k8s.io/v1", *INVENTORY)


class Claim(NamedTuple):
    """A ResourceClaim or a ResourceClaimTemplate."""

    ref: Ref
    content: str
    """Empty for a claim that was generated for one pod, since no job can name it."""
    devices: tuple[DeviceId, ...]
    pods: frozenset[str]
    """The UIDs of the pods that it is reserved for."""


def read_claim(kind: Ref, obj: Json) -> Claim:
    generated = any(o["kind"] == "Pod" for o in obj["metadata"].get("ownerReferences") or ())
    consumers = (obj.get("status") or {}).get("reservedFor") or ()
    return Claim(
        ownership.ref_of(kind, obj),
        "" if generated else content_of(obj),
        allocated_devices(obj),
        frozenset(consumer["uid"] for consumer in consumers),
    )


class DeviceReporter:
    def __init__(self, index: AttemptIndex, reporter: NodeReporter) -> None:
        self.tracker = DeviceTracker()
        self._index, self._reporter = index, reporter
        self._trouble: str | None = None
        self._shown = False
        self._published: ObjectInfo | None = None
        self._nodes: dict[str, pb.Node] = {}
        self._pods: dict[str, Pod] = {}
        """The pods of jobs that hold part of a node, by UID."""
        self._claims: dict[str, dict[Ref, Claim]] = {}
        """Those that are reserved, by the UID of each of their pods."""
        self._claiming = 0
        """How many bound pods of jobs have claims."""
        self._released: set[Ref] = set()
        self._selectors: dict[Ref | None, list[str]] = {}
        """By the claim or template that has them. The hub's are under None."""
        self._selectors_changed = False

    def watches_changed(self, trouble: str | None) -> None:
        """Empty once all kinds are listed. None if they aren't served, or not listed yet."""
        self._trouble = trouble

    def node_changed(self, old: pb.Node | None, new: pb.Node | None) -> pb.Node | None:
        """Returns the node with its devices."""
        if new:
            self._nodes[new.name] = new
            self.tracker.set_node(new.name, new.labels, new.allocatable)
        elif old:
            self._nodes.pop(old.name, None)
            self.tracker.remove_node(old.name)
        return new and self._with_devices(new)

    def _with_devices(self, node: pb.Node) -> pb.Node:
        if not (self._shown and (amounts := self.tracker.allocatable(node.name))):
            return node
        copy = pb.Node(allocatable=amounts, gpu_product=self.tracker.product(node.name))
        copy.MergeFrom(node)
        return copy

    def pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        self._claiming += bool(new and new.claims) - bool(old and old.claims)
        if new and new.instance and new.charge:
            self._pods[new.instance] = new
        elif old and self._pods.pop(old.instance, None):
            # Kubernetes frees its devices a moment later. Meanwhile they would seem a stranger's,
            # and a job that had preempted this one would go on to preempt another.
            for claim in list(self._claims.get(old.instance, {}).values()):
                if not claim.content:
                    self._occupy(claim, None)
                    self._released.add(claim.ref)

    def claim_changed(self, old: Claim | None, new: Claim | None) -> None:
        if not (claim := new or old):
            return
        if claim.ref not in self._released:
            self._occupy(old, new)
        elif not (old and new and (old.devices, old.pods) == (new.devices, new.pods)):
            self._released.remove(claim.ref)
            self._occupy(None, new)
        before, after = old and old.content, new and new.content
        if after and before != after:
            long = len(after) > LONGEST_CLAIMS
            obstacle = f"has over {LONGEST_CLAIMS:,} characters" if long else ""
            self._reporter.fixture_changed(claim.ref, None, _fixture(claim.ref, obstacle, after))
            self.set_selectors(selectors_in(after), claim.ref)
        elif before and not after:
            self._reporter.fixture_changed(claim.ref, None, None)
            self.set_selectors([], claim.ref)

    def set_selectors(self, expressions: list[str], owner: Ref | None = None) -> None:
        self._selectors_changed |= self._selectors.pop(owner, []) != expressions
        if expressions:
            self._selectors[owner] = expressions

    def _occupy(self, old: Claim | None, new: Claim | None) -> None:
        self.tracker.allocation_changed(old.devices if old else (), new.devices if new else ())
        if old:
            self._touch(old.pods)
            for uid in old.pods:
                del self._claims[uid][old.ref]
                if not self._claims[uid]:
                    del self._claims[uid]
        if new:
            self._touch(new.pods)
            for uid in new.pods:
                self._claims.setdefault(uid, {})[new.ref] = new

    def _touch(self, uids: Iterable[str]) -> None:
        for pod in filter(None, map(self._pods.get, uids)):
            if child := self._index.parent_of(pod):
                self._index.workqueue.touch(child.key)

    def publish(self) -> None:
        """Call this before attempts are reported, so that all of a report names the same groups."""
        was_shown, self._shown = self._shown, self._trouble == ""
        changed, used = self._refresh() if self._shown else (set[str](), set[str]())
        if was_shown != self._shown:
            changed = used = set(self._nodes)
        for name in sorted(changed):
            node = self._nodes[name]
            self._reporter.node_changed(node, self._with_devices(node))
        for name in sorted(used):
            self._reporter.devices_used(name, self.tracker.used(name) if self._shown else {})
        self._touch(self._claims if changed else ())
        inventory = None
        if self._trouble is not None:
            inventory = _fixture(_INVENTORY, self._trouble, self.tracker.inventory)
        if inventory != self._published:
            self._published = inventory
            self._reporter.fixture_changed(_INVENTORY, None, inventory)

    def _refresh(self) -> tuple[set[str], set[str]]:
        if self._selectors_changed:
            self._selectors_changed = False
            self.tracker.set_selectors(each for own in self._selectors.values() for each in own)
        return self.tracker.refresh()

    def add_usage(self, report: pb.ChildReport, job_pods: JobPods) -> None:
        """Adds the devices that deleting the job would free: those that no other pod shares.

        Pods and claims have separate watches, so it also counts the pods whose claims are late.
        """
        if not (self._shown and (self._claims or self._claiming)):
            return
        late = Counter(
            pod.task
            for pod in job_pods.pods.values()
            if pod.claims > len(self._claims.get(pod.instance, ()))
        )
        for task in report.tasks:
            task.unallocated = late[task.name]
        uids = {pod.instance for pod in job_pods.pods.values()}
        claims = {claim for uid in uids for claim in self._claims.get(uid, {}).values()}
        held = self.tracker.amounts(d for c in claims if c.pods <= uids for d in c.devices)
        for usage in report.usage:
            usage.used.update(held.get(usage.name, {}))


def _fixture(ref: Ref, obstacle: str, content: str) -> ObjectInfo:
    return ObjectInfo(ref, "", False, "", False, obstacle, content="" if obstacle else content)
