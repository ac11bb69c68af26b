"""Defines one fleet and its jobs twice: with GPU types, racks and DRA, and without them.

The clusters come in eight sorts: four GPU types, each with a device plugin and with DRA. Half of
the jobs have claims, half need one rack, and three quarters accept only two of the types.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.members import Member, Tally
from benchmarks.scale import devices, objects
from benchmarks.scale.setup import PooledMember, Setup
from hyperfed import features, marks
from hyperfed.dra.objects import read_class, read_slice
from hyperfed.jsontypes import Json
from hyperfed.pods import HOSTNAME, NodeRules, NodeTerm
from hyperfed.v1.member_pb2 import MemberInfo, Node
from hyperfed_agent.core.cluster import readers
from hyperfed_agent.core.cluster.devices import Claim, read_claim
from hyperfed_agent.core.cluster.topology import ClusterTopology
from hyperfed_agent.core.model import Pod, Ref

_PRODUCTS = ("NVIDIA H100 80GB HBM3", "NVIDIA B200", "NVIDIA A100-SXM4-80GB", "NVIDIA H200")
_TYPES = ("H100,A100", "B200,H200")
"""The list at a sort's position, modulo two, has its type."""
SORTS = 2 * len(_PRODUCTS)
KINDS = 4 * SORTS
"""So many probes in a row have every combination of features."""
_TYPED = 3 * objects.JOBS // 4


def _has_dra(number: int) -> bool:
    return number % SORTS >= len(_PRODUCTS)


class _BareMember(PooledMember):
    @staticmethod
    def _node(name: str, index: int) -> Json:
        node = objects.node(name, index)
        del node["metadata"]["labels"][objects.RACK]
        return node


class Bare(Setup):
    """Its nodes don't even have a rack's label, which would cost the hub something."""

    def member(self, name: str, tally: Tally) -> Member:
        return _BareMember(name, tally)


def _by_labels(spec: Json) -> NodeRules:
    """Without the host names that stand for a GPU type, which all nodes of a cluster share."""
    rules = NodeRules.of(spec)
    kept = (tuple(item for item in term.labels if item.key != HOSTNAME) for term in rules.terms)
    return replace(rules, terms=tuple(NodeTerm(labels) for labels in kept if labels))


class _RackedMember(Member):
    """Each pod takes a whole node in the fullest rack that its node affinity allows."""

    def __init__(self, name: str, tally: Tally) -> None:
        super().__init__(name, tally, (), objects.NAMESPACES)
        number = int(name.rpartition("-")[2])
        self._product, self._dra = _PRODUCTS[number % len(_PRODUCTS)], _has_dra(number)
        self._racks: dict[str, list[Node]] = defaultdict(list)
        """The free nodes of each."""
        self._taken: dict[str, Node] = {}
        self._claims: dict[str, Claim] = {}
        self._last: tuple[Json, list[Node]] = {}, []
        topology = ClusterTopology([objects.RACK], self.core.node_changed)
        for node in map(readers.read_node, self._nodes()):
            topology.node_changed(None, node)
            self._racks[node.labels[objects.RACK]].append(node)
            if self._dra:
                published = read_slice(devices.resource_slice(node.name, self._product))
                self.core.devices.tracker.slice_changed(None, published)
        if self._dra:
            self.core.devices.tracker.class_changed(None, read_class(devices.DEVICE_CLASS))
            self.core.devices.watches_changed("")
        templates = [f"{devices.TEMPLATE.api_version}/{devices.TEMPLATE.kind}"] * self._dra
        info = MemberInfo(
            topology=topology.message, features=sorted(features.ALL), dependency_kinds=templates
        )
        info.MergeFrom(self.INFO)
        self.core.member_changed(info, True)

    def _nodes(self) -> Iterator[Json]:
        for index in range(objects.NODES):
            node = objects.node(f"{self.name}-node-{index}", index)
            labels = node["metadata"]["labels"]
            labels[objects.RACK] = f"{self.name}-{labels[objects.RACK]}"
            if self._dra:
                del node["status"]["allocatable"][objects.GPU]
            else:
                labels["nvidia.com/gpu.product"] = self._product.replace(" ", "-")
            yield node

    def _bind(self, spec: Json) -> str | None:
        if ("resourceClaims" in spec) != self._dra:
            return None
        if self._last[0] is not spec or not self._last[1]:
            rules, racks = _by_labels(spec), sorted(self._racks.values(), key=len)
            whole = (rack for rack in racks if len(rack) >= objects.PODS)
            allowed = (rack for rack in whole if rules.selects(rack[-1].name, rack[-1].labels))
            self._last = spec, next(allowed, [])
        if not (rack := self._last[1]):
            return None
        self._taken[rack[-1].name] = rack[-1]
        return rack.pop().name

    def _release(self, pod: Pod, pool: str) -> None:
        node = self._taken.pop(pod.node)
        self._racks[node.labels[objects.RACK]].append(node)

    def _add_pod(self, pod: Pod) -> Pod:
        if not self._dra:
            return super()._add_pod(pod)
        pod = super()._add_pod(pod._replace(instance=self._new_uid()))
        assert pod.owner
        given = devices.allocated_claim(pod.owner.ref.namespace, pod.name, pod.instance, pod.node)
        claim = self._claims[pod.instance] = read_claim(devices.CLAIM, given)
        self.core.devices.claim_changed(None, claim)
        return pod

    def _remove_pod(self, pod: Pod) -> None:
        super()._remove_pod(pod)
        if self._dra:
            self.core.devices.claim_changed(self._claims.pop(pod.instance), None)

    def _dependency_changed(self, kind: Ref, old: Json | None, new: Json | None) -> None:
        super()._dependency_changed(kind, old, new)
        if kind == devices.TEMPLATE:
            before, after = (read_claim(kind, each) if each else None for each in (old, new))
            self.core.devices.claim_changed(before, after)


class Hardware(Setup):
    def member(self, name: str, tally: Tally) -> Member:
        return _RackedMember(name, tally)

    def shared_objects(self) -> list[Json]:
        return list(map(devices.claim_template, objects.NAMESPACES))

    def team_job(self, number: int) -> Json:
        """Those that accept any type come last, or they would take the others' nodes."""
        turn, cluster = divmod(number, self.clusters)
        typed = turn % objects.JOBS < _TYPED
        return _using(super().team_job(number), cluster, typed=typed, racked=turn % 2 == 0)

    def probe_job(self, name: str, number: int, pool: str = objects.SPARE) -> Json:
        turn = number // SORTS
        typed, racked = (turn + number // 2) % 4 != 0, (turn + number) % 2 == 0
        return _using(super().probe_job(name, number, pool), number, typed=typed, racked=racked)

    def split_jobs(self, gpus: int) -> list[Json]:
        return [_split_job(gpus, racked=racked) for racked in (False, True)]


def _split_job(gpus: int, *, racked: bool) -> Json:
    job = _using(objects.split_job(gpus), SORTS - 1, typed=True, racked=racked)
    job["metadata"]["annotations"]["hyperfed.io/claimed-gpus"] = f"{devices.TEMPLATE_NAME}=8"
    return job


def _using(job: Json, sort: int, *, typed: bool, racked: bool) -> Json:
    """Makes it a job that clusters of that sort can run."""
    template = job["spec"]["replicatedJobs"][0]["templateSpec"]
    if typed:
        job["metadata"]["annotations"] = {marks.GPU_TYPES: _TYPES[sort % len(_TYPES)]}
    if racked:
        template["networkTopology"] = {"mode": "hard", "highestTierName": "rack"}
    if _has_dra(sort):
        pod = template["tasks"][0]["template"]["spec"]
        pod["resourceClaims"] = [
            {"name": "gpus", "resourceClaimTemplateName": devices.TEMPLATE_NAME}
        ]
        resources = pod["containers"][0]["resources"]
        del resources["limits"][objects.GPU]
        resources["claims"] = [{"name": "gpus"}]
    return job
