"""Plays the agents of a fleet with GPU types, racks, DRA and shared GPUs."""

from hyperfed import features, registry
from hyperfed.fleet import Fleet
from hyperfed.kinds.trainjob.runtimes import TRAINJOB_CRD
from hyperfed.v1 import member_pb2
from hyperfed_hub.dryrun.plan import state_of
from tests.hub.racks import BLOCK, RACK
from tests.services.agents import GPU
from tests.services.dashboard.browsing import Member

_KINDS = registry.TRAINJOB, registry.DEPLOYMENT, registry.STATEFUL_SET


def nodes(count, product, rack="", block="b1", gpus=8, **fields):
    labels = {"nvidia.com/gpu.product": product} if product else {}
    labels |= {RACK: rack, BLOCK: block} if rack else {}
    resources = {"cpu": "95500m", "memory": "1056298344Ki"} | ({GPU: gpus} if gpus else {})
    return {"count": count, "resources": resources, "labels": labels, **fields}


H100, A100 = "NVIDIA-H100-80GB-HBM3", "NVIDIA-A100-SXM4-80GB"
_DEVICES = [{"class": "gpu.nvidia.com", "count": 8, "used": 3, "attributes": {"productName": H100}}]
_SLICED = {"sharing": {"scheme": "time-slicing", "replicas": 8}, "used": {GPU: 1}}
CLUSTERS = [
    {
        "name": "east",
        "topology": [RACK],
        "nodes": [
            nodes(2, "", "r1", gpus=0, devices=_DEVICES),
            nodes(1, "Tesla-T4", "r2", gpus=2, **_SLICED),
        ],
    },
    {"name": "north", "nodes": [nodes(2, "")]},
    {
        "name": "west",
        "topology": [RACK, BLOCK],
        "nodes": [
            nodes(2, H100, "r2"),
            nodes(4, H100, "r10"),
            nodes(2, A100, "r1", "b2"),
            nodes(1, H100, "r1", "b2", unschedulable=True),
            nodes(1, A100),
        ],
    },
]


class FleetMember(Member):
    """It reports one cluster of a fleet file."""

    def __init__(self, hub, cluster, credential=None):
        super().__init__(hub, cluster["name"], nodes=0, credential=credential)
        self._own = state_of(Fleet.model_validate({"clusters": [cluster]})).members[self.name]
        for name, node in self._own.nodes.items():
            self._used[name] = self._own.usage.get(name, {}).get(GPU, 0)
            self.nodes[name] = member_pb2.Node(
                name=name,
                ready=True,
                unschedulable=node.unschedulable,
                labels=dict(node.labels.items()),
                allocatable=node.allocatable,
                gpu_product=node.gpu_product,
            )

    def full_report(self):
        *parts, last = super().full_report()
        info = last.member
        info.features.extend(features.ALL)
        info.kinds.extend(f"{kind.api_version}/{kind.name}" for kind in _KINDS)
        info.dependency_kinds.extend(
            f"{kind.api_version}/{kind.name}" for kind in registry.OPTIONAL_DEPENDENCIES.values()
        )
        for tier in self._own.info.topology.tiers:
            info.topology.tiers.add(**tier._asdict())
        for ref, content in {**self._own.contents, TRAINJOB_CRD: "3"}.items():
            last.fixtures.add(object=ref._asdict(), content=content)
        for usage in last.usage:
            usage.used.update({**self._own.usage.get(usage.name, {}), **usage.used})
        return [*parts, last]
