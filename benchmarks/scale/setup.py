"""Says which members a run of the scale benchmark has, and which jobs it submits."""

from dataclasses import dataclass

from benchmarks.members import POOL, Member, Tally
from benchmarks.scale import objects
from hyperfed.jsontypes import Json
from hyperfed_agent.core.cluster import readers
from hyperfed_agent.core.model import Pod


class PooledMember(Member):
    """Each pod takes a whole node of the pool that it selects."""

    def __init__(self, name: str, tally: Tally) -> None:
        nodes = [readers.read_node(self._node(f"{name}-node-{n}", n)) for n in range(objects.NODES)]
        super().__init__(name, tally, nodes, objects.NAMESPACES)
        self._free: dict[str, list[str]] = {objects.BUSY: [], objects.SPARE: []}
        for node in nodes:
            self._free[node.labels[POOL]].append(node.name)

    @staticmethod
    def _node(name: str, index: int) -> Json:
        return objects.node(name, index)

    def _bind(self, spec: Json) -> str | None:
        free = self._free[spec["nodeSelector"][POOL]]
        return free.pop() if free else None

    def _release(self, pod: Pod, pool: str) -> None:
        self._free[pool].append(pod.node)


@dataclass(frozen=True)
class Setup:
    """Clusters that are all alike, and jobs that can run in any of them."""

    clusters: int

    def member(self, name: str, tally: Tally) -> Member:
        return PooledMember(name, tally)

    def shared_objects(self) -> list[Json]:
        """What the hub must have before the first job."""
        return []

    def team_job(self, number: int) -> Json:
        return objects.team_job(number)

    def probe_job(self, name: str, number: int, pool: str = objects.SPARE) -> Json:
        return objects.probe_job(name, pool)

    def split_jobs(self, gpus: int) -> list[Json]:
        return [objects.split_job(gpus)]
