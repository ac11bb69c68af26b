"""Compares the hub's answers with the real kube-scheduler's, on seeded fleets and claims.

The hub knows only what a real agent has read from the same API server.
"""

import asyncio
import os
from collections import Counter

import pytest

from hyperfed.kinds.podsets import Ref
from hyperfed_hub.dryrun.plan import preview
from hyperfed_hub.model.reports import Report
from hyperfed_services.wire.agent_messages import add_part
from tests.agent.rig import Rig
from tests.hub import builders as b
from tests.hub.world import World
from tests.sandbox.claims.cases import (
    BOUND,
    LABEL,
    PENDING,
    Case,
    class_objects,
    pod_specs,
    said,
)
from tests.sandbox.device_cluster import device_cluster, plain_node
from tests.support import eventually

AT_ONCE = 10
"""So many cases share the cluster, each on its own nodes."""
FROM, SEEDS = int(os.environ.get("CLAIMS_FROM", "0")), int(os.environ.get("CLAIMS_SEEDS", "500"))


class Hub:
    def __init__(self, stream):
        self._stream, self._world = stream, World()
        self._world.configure("dra")

    def knows(self, marker):
        """Take the agent's reports, and say whether each of its watches has come to the marker."""
        state = self._world.state
        if self._stream.parts and not self._stream.parts[-1].more:
            report = Report()
            for part in self._stream.parts:
                add_part(report, part)
                if not part.more:
                    state.report("dra", report)
                    report = Report()
            self._stream.parts.clear()
        member = state.members["dra"]
        used = +Counter(member.usage.get(marker, {}))
        return (
            Ref("ResourceClaimTemplate", "default", marker) in member.contents
            and marker in member.table.devices.inventory.classes
            and "cpu" in used
            and any(name.startswith("device:") for name in used)
        )

    def plan(self, job):
        [planned] = preview(self._world.scheduler, [self._world.checked(job)], 0)
        return planned


def objects_of(case):
    for node in case.nodes:
        yield plain_node(node.name, node.cpu, {LABEL: case.name})
        if node.used_cpu:
            metadata = {"name": f"tenant-{node.name}", "namespace": "default"}
            spec = b.asking({"cpu": node.used_cpu}, nodeName=node.name)
            yield {"kind": "Pod", "metadata": metadata, "spec": spec}
    yield from case.device_objects()


async def run(case, planned, cluster):
    """Return the hub's answer and the scheduler's, which is also given refused jobs."""
    sent = pod_specs(planned.children[0][1]) if planned.placed else None
    specs, refusal = sent or pod_specs(case.job()), ""
    for task in case.pod_order():
        if refusal := (await cluster.verdict(specs[task])).message:
            break
    try:
        assert not (sent and refusal), f"the hub placed it, but kube-scheduler says: {refusal}"
        answer, cause = said(planned), case.judge(planned)
        assert refusal or PENDING not in (answer, cause), "it can't fit, but it was bound"
    except AssertionError as error:
        first = case.seed - case.seed % AT_ONCE
        print(f"seed {case.seed}: {error}\n  {planned.explanation}")
        print(f"  rerun with CLAIMS_FROM={first} CLAIMS_SEEDS={AT_ONCE}")
        answer = "mismatch"
    return answer, "pending" if refusal else "bound"


@pytest.mark.parametrize(
    "seeds",
    [
        pytest.param(range(6), id="few"),
        pytest.param(range(FROM, FROM + SEEDS), id="many", marks=pytest.mark.long),
    ],
)
@pytest.mark.timeout(1800)
async def test_kube_scheduler_agrees_with_the_hub(seeds, tmp_path):
    results = Counter()
    async with (
        device_cluster(tmp_path / "member") as cluster,
        Rig(tmp_path, cluster.kubeconfig, "default") as rig,
    ):
        hub = Hub(await rig.start())
        for start in range(0, len(seeds), AT_ONCE):
            await cluster.clear()
            cases = list(map(Case, seeds[start : start + AT_ONCE]))
            objects = (obj for case in cases for obj in objects_of(case))
            marker = await cluster.create(*class_objects(), *objects)
            await eventually(lambda marker=marker: hub.knows(marker))
            runs = [run(case, hub.plan(case.job()), cluster) for case in cases]
            results.update(await asyncio.gather(*runs))
            print(results.total(), end=" ", flush=True)
    print()
    for (answer, outcome), count in sorted(results.items()):
        print(f"{count:5} {answer}; {outcome} in kube-scheduler")
    assert not any(answer == "mismatch" for answer, _ in results)
    assert min(results[BOUND, "bound"], results[PENDING, "pending"]) >= len(seeds) // 4
