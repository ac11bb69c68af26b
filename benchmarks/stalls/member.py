"""Models a member cluster whose pods share nodes by GPUs, beside other tenants' pods."""

from benchmarks.members import Member, Tally
from benchmarks.stalls import inputs
from hyperfed.jsontypes import Json
from hyperfed.kinds.parts import value_at
from hyperfed.pods import HOSTNAME, PREFERRED, amounts, pod_requests
from hyperfed.quantity import UNIT
from hyperfed.v1.member_pb2 import Node
from hyperfed_agent.core.model import Pod


class SharedMember(Member):
    def __init__(self, name: str, tally: Tally, nodes: int) -> None:
        names, has = [f"{name}-node-{n}" for n in range(nodes)], amounts(inputs.NODE)
        own = (Node(name=n, labels={HOSTNAME: n}, allocatable=has, ready=True) for n in names)
        super().__init__(name, tally, own, (inputs.HEAVY, inputs.OTHER))
        self._free = dict.fromkeys(names, inputs.GPUS_PER_NODE * UNIT)
        for index, node in enumerate(names):
            charge = tuple(amounts(inputs.used_by_others(index)).items())
            self.core.pod_changed(None, Pod(f"tenant-{index}", node, charge))

    def _bind(self, spec: Json) -> str | None:
        """Takes a node that the hub prefers if it can, as kube-scheduler would."""
        wanted = pod_requests(spec).get(inputs.GPU, 0)
        terms = value_at(spec, ("affinity", "nodeAffinity", PREFERRED))
        preferred = terms[-1]["preference"]["matchExpressions"][0]["values"] if terms else ()
        for nodes in (preferred, self._free):
            if node := next((n for n in nodes if self._free[n] >= wanted), None):
                self._free[node] -= wanted
                return node
        return None

    def _release(self, pod: Pod, pool: str) -> None:
        self._free[pod.node] += dict(pod.charge).get(inputs.GPU, 0)
