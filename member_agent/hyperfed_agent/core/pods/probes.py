"""Runs an order's HTTP and TCP probes against the job's own pods, until each probe has passed.

An order names no host: every address comes from a pod that the job owns. Every pod must pass, so a
probe goes through them a batch at a time, and pauses at the first batch that has a failure.
"""

import ipaddress
from itertools import islice

from hyperfed.shortening import shortened
from hyperfed.v1 import member_pb2 as pb
from hyperfed_agent.core.model import Pod, Probe
from hyperfed_agent.core.requests import Action, Request
from hyperfed_agent.core.state.child import Child, ProbeState
from hyperfed_agent.core.state.index import AttemptIndex
from hyperfed_agent.core.state.pod_index import JobPods
from hyperfed_agent.core.workqueue import Retry

BATCH = 8
LONGEST_PAUSE_SECONDS = 5


def reconcile(index: AttemptIndex, child: Child, job_pods: JobPods) -> None:
    order = child.order
    if not (order and order.probes) or order.intent == pb.INTENT_REMOVE:
        return
    if any(_due(index, child, job_pods, probe) for probe in order.probes):
        index.workqueue.start_probing(child.key, _round(index, child, order.probes))


def _due(index: AttemptIndex, child: Child, job_pods: JobPods, probe: Probe) -> bool:
    if not child.job or child.job.ending or child.job.deleted_at:
        return False
    state = child.probe_states.setdefault(probe.id, ProbeState())
    if state.passed:
        return False
    counts = job_pods.counts
    for task in (task for task in child.job.tasks if probe.task in ("", task.name)):
        pods = counts.get(task.name)
        if (pods["running"] + pods["succeeded"] if pods else 0) < task.replicas:
            child.probe_states[probe.id] = ProbeState(pods=state.pods)
            return False
    return index.workqueue.reached(child.key, state.retry.due)


def _round(index: AttemptIndex, child: Child, probes: tuple[Probe, ...]) -> Action[None]:
    for probe in probes:
        if _due(index, child, index.pods_of(child), probe):
            yield from _try(index, child, probe)


def _try(index: AttemptIndex, child: Child, probe: Probe) -> Action[None]:
    state = child.probe_states[probe.id]
    pods = (p for p in index.pods_of(child).pods.values() if probe.task in ("", p.task))
    untried = (p for p in pods if p.state != "terminating" and (p.name, p.ip) not in state.pods)
    batch = list(islice(untried, BATCH + 1))
    last, batch = len(batch) <= BATCH, batch[:BATCH]
    failures = {pod.name: _obstacle(pod, probe) for pod in batch}
    if addresses := {pod.name: pod.ip for pod in batch if not failures[pod.name]}:
        reply = yield Request("probe", child.record.ref, addresses, probe=probe)
        failures |= reply.body
    present = index.pods_of(child).pods
    for pod in batch:
        # The address of a pod that went meanwhile may be a stranger's by now.
        if not (now := present.get(pod.name)) or (now.ip, now.state) != (pod.ip, pod.state):
            failures[pod.name] = failures[pod.name] or "changed while it was probed"
        elif not failures[pod.name]:
            state.pods.add((pod.name, pod.ip))
    if failed := min((name for name, why in failures.items() if why), default=""):
        state.failure = shortened(f"pod {failed}: {failures[failed]}")
        state.retry.later(index.workqueue.now, limit=LONGEST_PAUSE_SECONDS)
    elif last:
        child.probe_states[probe.id] = ProbeState(passed=True)
    else:
        state.retry = Retry()


def _obstacle(pod: Pod, probe: Probe) -> str:
    if pod.state != "running":
        return "isn't running"
    if pod.host_ports is not None and probe.port not in pod.host_ports:
        return f"shares its node's network, and declares no TCP port {probe.port}"
    try:
        address = ipaddress.ip_address(pod.ip)
    except ValueError:
        return "has no IP address"
    address = getattr(address, "ipv4_mapped", None) or address
    if address.is_link_local or address.is_multicast or address.is_unspecified:
        return f"{pod.ip} is no pod's address"
    return ""
