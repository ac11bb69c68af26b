"""Collects a workload's pod counts from the aggregator, and its pods from the agents."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from contextlib import aclosing

from hyperfed.errors import UnavailableError
from hyperfed.trees import Pod
from hyperfed.v1 import inquiry_pb2 as pb
from hyperfed.v1.leader_pb2 import CountPodsRequest
from hyperfed_hub.model.records import Child, Placement, Stage
from hyperfed_hub.model.reports import AttemptId
from hyperfed_hub.status.live_tree import ObservedPods
from hyperfed_services.api.agent_proxy import AgentProxy
from hyperfed_services.election.client import LeaderClient
from hyperfed_services.runtime.clock import Clock
from hyperfed_services.store import format as fmt
from hyperfed_services.wire.agent_messages import attempt_message

_COUNT_SECONDS = 3
_ANSWER_SECONDS = 15
_MOST_PODS = 50_000
"""The limit for one cluster's answer. It bounds the memory that a faulty agent can take."""


async def observe_pods(
    placement: Placement,
    revision: int,
    leaders: LeaderClient,
    proxy: AgentProxy | None,
    clock: Clock,
) -> dict[str, ObservedPods]:
    """Returns pod counts by child key, and with `proxy` the pods too."""
    by_cluster: dict[str, list[Child]] = defaultdict(list)
    for child in placement.children.values():
        if child.issued or (child.stage is Stage.ENDED and child.cluster and not child.expired):
            by_cluster[child.cluster].append(child)
    observed = {child.key: ObservedPods() for children in by_cluster.values() for child in children}
    async with asyncio.TaskGroup() as tasks:
        if observed:
            tasks.create_task(_count(placement, revision, leaders, observed), name="count")
        if proxy:
            for children in by_cluster.values():
                tasks.create_task(
                    _list(placement.uid, children, proxy, observed, clock), name="pods"
                )
    return observed


async def _count(
    placement: Placement, revision: int, leaders: LeaderClient, observed: dict[str, ObservedPods]
) -> None:
    request = CountPodsRequest(workload_uid=placement.uid, revision=revision)
    try:
        response = await leaders.call(fmt.AGGREGATOR, "CountPods", request, _COUNT_SECONDS)
    except UnavailableError as error:
        for each in observed.values():
            each.notes.append(f"no counts: {error}")
        return
    for report in response.children:
        key = report.id.child
        if key in observed and placement.children[key].attempt == report.id.attempt:
            # A faulty pod may not have started, so it can't just be taken from those that run.
            ready = {t.name: max(0, min(t.running, t.bound - t.faulty)) for t in report.tasks}
            observed[key].ready = ready


async def _list(
    uid: str,
    children: Sequence[Child],
    proxy: AgentProxy,
    observed: dict[str, ObservedPods],
    clock: Clock,
) -> None:
    cluster = children[0].cluster
    try:
        found = await _ask(uid, children, proxy, clock)
    except UnavailableError as error:
        for child in children:
            observed[child.key].notes.append(f"no pods: {error}")
        return
    for child in children:
        observed[child.key].pods = found.get(child.key)
        if child.key not in found and child.stage is Stage.CREATED:
            observed[child.key].notes.append(f"no pods: the agent of {cluster} doesn't know it")


async def _ask(
    uid: str, children: Sequence[Child], proxy: AgentProxy, clock: Clock
) -> dict[str, list[tuple[str, Pod]]]:
    cluster, count = children[0].cluster, 0
    attempts = [attempt_message(AttemptId(uid, child.key, child.attempt)) for child in children]
    answers = proxy.ask(cluster, pb.Question(pods=pb.PodsQuestion(attempts=attempts)))
    keys = {child.key for child in children}
    found: dict[str, list[tuple[str, Pod]]] = {}
    try:
        async with clock.timeout(_ANSWER_SECONDS), aclosing(answers):
            async for answer in answers:
                part = answer.pods
                if (count := count + len(part.pods)) > _MOST_PODS:
                    raise UnavailableError(f"{cluster} has more than {_MOST_PODS:,} of them")
                if part.id.child in keys and not part.unknown:
                    pods = ((pod.task, _pod(pod, cluster)) for pod in part.pods)
                    found.setdefault(part.id.child, []).extend(pods)
    except TimeoutError:
        late = f"the agent of {cluster} didn't finish its answer in {_ANSWER_SECONDS} s"
        raise UnavailableError(late) from None
    return found


def _pod(pod: pb.Pod, cluster: str) -> Pod:
    return Pod(pod.name, pod.phase, pod.ready, pod.node, cluster, pod.ip, pod.reason)
