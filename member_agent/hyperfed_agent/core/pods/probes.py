"""Tries a job's own pods with the HTTP and TCP probes of its order, until each probe has passed.

An order names no host: every address comes from a pod that the job owns. Every pod must pass, so
a probe goes through them a batch at a time, and pauses at the first batch that has a failure.
"""

import ipaddress
from itertools import islice

from hyperfed.shortening import shortened
from hyperfed.v1 import member_pb2 as pb
from hyperfed_agent.core.model import Pod, Probe
from hyperfed_agent.core.requests import Errand, Request
from hyperfed_agent.core.state.child import Child, Trial
from hyperfed_agent.core.state.index import Roster
from hyperfed_agent.core.state.pod_index import Brood
from hyperfed_agent.core.workqueue import Retry

BATCH = 8
LONGEST_PAUSE_SECONDS = 5


def reconcile(roster: Roster, child: Child, brood: Brood) -> None:
    order = child.order
    if not (order and order.probes) or order.intent == pb.INTENT_REMOVE:
        return
    if any(_due(roster, child, brood, probe) for probe in order.probes):
        roster.agenda.start_probing(child.key, _round(roster, child, order.probes))


def _due(roster: Roster, child: Child, brood: Brood, probe: Probe) -> bool:
    if not child.job or child.job.ending or child.job.deleted_at:
        return False
    trial = child.trials.setdefault(probe.id, Trial())
    if trial.passed:
        return False
    counts = brood.counts
    for task in (task for task in child.job.tasks if probe.task in ("", task.name)):
        pods = counts.get(task.name)
        if (pods["running"] + pods["succeeded"] if pods else 0) < task.replicas:
            child.trials[probe.id] = Trial(pods=trial.pods)
            return False
    return roster.agenda.reached(child.key, trial.retry.due)


def _round(roster: Roster, child: Child, probes: tuple[Probe, ...]) -> Errand[None]:
    for probe in probes:
        if _due(roster, child, roster.brood(child), probe):
            yield from _try(roster, child, probe)


def _try(roster: Roster, child: Child, probe: Probe) -> Errand[None]:
    trial = child.trials[probe.id]
    pods = (p for p in roster.brood(child).pods.values() if probe.task in ("", p.task))
    untried = (p for p in pods if p.state != "terminating" and (p.name, p.ip) not in trial.pods)
    batch = list(islice(untried, BATCH + 1))
    last, batch = len(batch) <= BATCH, batch[:BATCH]
    failures = {pod.name: _obstacle(pod, probe) for pod in batch}
    if addresses := {pod.name: pod.ip for pod in batch if not failures[pod.name]}:
        reply = yield Request("probe", child.record.ref, addresses, probe=probe)
        failures |= reply.body
    present = roster.brood(child).pods
    for pod in batch:
        # The address of a pod that went meanwhile may be a stranger's by now.
        if not (now := present.get(pod.name)) or (now.ip, now.state) != (pod.ip, pod.state):
            failures[pod.name] = failures[pod.name] or "changed while it was probed"
        elif not failures[pod.name]:
            trial.pods.add((pod.name, pod.ip))
    if failed := min((name for name, why in failures.items() if why), default=""):
        trial.failure = shortened(f"pod {failed}: {failures[failed]}")
        trial.retry.later(roster.agenda.now, limit=LONGEST_PAUSE_SECONDS)
    elif last:
        child.trials[probe.id] = Trial(passed=True)
    else:
        trial.retry = Retry()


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
