"""Decides which domain each gated pod of a job with partitions gets.

A pod with an index belongs to the partition that this gives. Any other joins the first partition
that lacks a pod, so a replacement takes the place of the pod that it replaces.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import count

import orjson

from hyperfed import marks
from hyperfed.jsontypes import Json
from hyperfed.pods import REQUIRED
from hyperfed.selectors import Selector, as_expressions
from hyperfed.topology.partitions import Partitions, read_mark
from hyperfed_agent.core.model import Job, Pod, TopologyGate
from hyperfed_agent.core.state.pod_index import JobPods

_LIVE = ("pending", "running", "unknown")


def to_release(
    job: Job, job_pods: JobPods, released: Mapping[str, int]
) -> Iterator[tuple[Pod, int, tuple[Json, ...]]]:
    """Yield each pod that can go ahead, with its partition and the patch that lifts its gate.

    `released` has the partitions of the pods whose gate the watch still shows, by UID.
    """
    tables = read_mark(job.partitions)
    taken = Counter(
        (pod.task, released.get(pod.instance, pod.partition))
        for pod in job_pods.pods.values()
        if pod.state in _LIVE
    )
    lowest = Counter[str]()
    for pod in job_pods.unplaced.values():
        gate, table = pod.topology_gate, tables.get(pod.task)
        if not (gate and table) or pod.instance in released:
            continue
        if (index := table.pod_index.of(orjson.loads(gate.labels))) is None:
            later = count(lowest[pod.task])
            partition = lowest[pod.task] = next(n for n in later if taken[pod.task, n] < table.size)
        else:
            partition = index // table.size
        taken[pod.task, partition] += 1
        yield pod, partition, tuple(_patch(pod, gate, table, partition))


def _patch(pod: Pod, gate: TopologyGate, table: Partitions, partition: int) -> Iterator[Json]:
    path = f"/spec/schedulingGates/{gate.position}"
    yield {"op": "test", "path": "/metadata/uid", "value": pod.instance}
    yield {"op": "test", "path": f"{path}/name", "value": marks.TOPOLOGY_GATE}
    yield {"op": "remove", "path": path}
    if not gate.left_to_kueue:
        affinity = _narrowed(orjson.loads(gate.affinity), table.domain_of(partition))
        yield {"op": "add", "path": "/spec/affinity", "value": affinity}
        label = marks.POD_PARTITION.replace("/", "~1")
        yield {"op": "add", "path": f"/metadata/labels/{label}", "value": str(partition)}


def _narrowed(affinity: Json, domain: Selector) -> Json:
    """An API server lets a gated pod's terms gain requirements, but keeps their number."""
    own, added = affinity.get("nodeAffinity") or {}, as_expressions(domain)
    terms = [
        term | {"matchExpressions": [*term.get("matchExpressions", ()), *added]} if term else term
        for term in own.get(REQUIRED, {}).get("nodeSelectorTerms", ())
    ]
    required = {"nodeSelectorTerms": terms or [{"matchExpressions": added}]}
    return affinity | {"nodeAffinity": own | {REQUIRED: required}}
