"""Measures the CPU of the one decision that preempts, on a scheduler in this process.

In a running hub the cost of that decision can't be told from that of storing and sending it.
"""

import gc
import random
import time
from collections import Counter

from benchmarks.figures import Figure
from benchmarks.stalls import inputs
from hyperfed.fleet import Fleet
from hyperfed.jsontypes import Json
from hyperfed.kinds.workload import read_workload
from hyperfed.manifests import check
from hyperfed_hub.cache.cluster_info import ClusterInfo
from hyperfed_hub.dryrun.plan import state_of
from hyperfed_hub.model.reports import ChildReport, Presence, Report, TaskReport
from hyperfed_hub.scheduler.scheduler import Scheduler

_NOW = 100.0
_TARGET_VICTIMS = 768


def _all_running(member: ClusterInfo) -> Report:
    """What its agent reports once each job's one pod runs where the hub placed it."""
    usage, children = {name: Counter(used) for name, used in member.usage.items()}, {}
    for id_, assumed in member.assumed.items():
        [(task, _, shape)], [[node]] = assumed.pod_sets, assumed.hosts
        usage[node].update(used := dict(shape.requests))
        tasks = (TaskReport(task, running=1, bound=1),)
        children[id_] = ChildReport(
            id_, Presence.PRESENT, phase="Running", tasks=tasks, usage={node: used}
        )
    return Report(usage=dict(usage), children=dict(children))


def decision(nodes: int) -> Figure:
    each = [{"resources": inputs.NODE, "used": inputs.used_by_others(n)} for n in range(nodes)]
    clusters = [{"name": f"cluster-{n}", "nodes": each} for n in range(inputs.CLUSTERS)]
    state = state_of(Fleet.model_validate({"clusters": clusters}))
    scheduler, chance = Scheduler(state), random.Random(0)

    def submit(obj: Json, name: str) -> None:
        metadata = obj["metadata"] | {"name": name, "uid": name, "generation": 1}
        state.put_workload(read_workload(obj | {"metadata": metadata}, _NOW - chance.random()))

    def decide_all() -> set[str]:
        changed = {change.uid for change in scheduler.decide(_NOW)}
        while scheduler.unfinished:
            changed.update(change.uid for change in scheduler.decide(_NOW))
        return changed

    for obj in inputs.priority_classes():
        state.put_object(check(obj)[0])
    low = inputs.low_jobs(nodes)
    checked = check(low[0])[0]
    for obj in low:
        submit(checked, obj["metadata"]["name"])
    decide_all()
    for name, member in state.members.items():
        state.report(name, _all_running(member))
    decide_all()
    submit(check(inputs.preemptor(nodes))[0], "high")
    gc.collect()
    began = time.process_time()
    victims = len(decide_all() - {"high"})
    took = time.process_time() - began
    if victims != len(low) // 2:
        raise RuntimeError(f"it evicted {victims} jobs where {len(low) // 2} would do")
    target = 1 if victims <= _TARGET_VICTIMS else None
    return Figure(f"CPU to decide on {victims:,} victims", took, "s", at_most=target)
