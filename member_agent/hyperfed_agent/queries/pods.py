"""Answers the hub's query for the pods of attempts.

The core says which pods are an attempt's and of which task, as it does for its reports. Their state
is read from the API server, since the core keeps no readiness.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Iterator

from hyperfed import marks
from hyperfed.errors import UnavailableError
from hyperfed.jsontypes import Json
from hyperfed.kube import KubeClient
from hyperfed.v1 import inquiry_pb2 as pb
from hyperfed_agent.core.cluster import containers
from hyperfed_agent.core.core import Core
from hyperfed_agent.core.kinds import vcjob
from hyperfed_agent.core.model import Attempt, Ref
from hyperfed_agent.core.resources import POD
from hyperfed_agent.paths import path_of

_PAGE = 250


async def answer_pods(
    core: Core, client: KubeClient, question: pb.PodsQuestion
) -> AsyncGenerator[pb.Answer]:
    if not core.synced:
        raise UnavailableError("it has yet to read its cluster")
    for id_ in question.attempts:
        attempt = Attempt.of(id_)
        made = core.pod_tasks(attempt)
        if not (made and made[1]):
            yield pb.Answer(pods=pb.PodsAnswer(id=id_, unknown=made is None))
            continue
        ref, tasks = made
        for selector in selectors(attempt, ref):
            async for page in pages(client, ref.namespace, {"labelSelector": selector}):
                ours = [obj for obj in page if obj["metadata"]["name"] in tasks]
                pods = [read_pod(obj, tasks.pop(obj["metadata"]["name"])) for obj in ours]
                yield pb.Answer(pods=pb.PodsAnswer(id=id_, pods=pods))
            if not tasks:
                break


def selectors(attempt: Attempt, ref: Ref) -> Iterator[str]:
    if ref.type == vcjob.TYPE:
        yield f"{vcjob.JOB_LABEL}={ref.name}"
    else:
        yield f"{marks.POD_OWNER}={marks.owner_label(*attempt)}"
        yield ""  # Pods from a template that the hub couldn't label.


async def pages(
    client: KubeClient, namespace: str, choice: dict[str, str]
) -> AsyncIterator[list[Json]]:
    params = choice | {"limit": str(_PAGE)}
    while True:
        page = await client.get(path_of(POD.at(namespace)), params)
        yield page.get("items") or []
        if not (token := page["metadata"].get("continue")):
            return
        params["continue"] = token


def read_pod(obj: Json, task: str) -> pb.Pod:
    metadata, spec, status = obj["metadata"], obj["spec"], obj.get("status") or {}
    conditions = {c.get("type"): c for c in status.get("conditions") or ()}
    phase = "Terminating" if metadata.get("deletionTimestamp") else status.get("phase") or "Pending"
    fault = containers.fault_of(metadata["name"], spec, status)
    reason = status.get("reason") or (fault.reason if fault else "")
    if not spec.get("nodeName"):
        reason = reason or conditions.get("PodScheduled", {}).get("reason", "")
    return pb.Pod(
        name=metadata["name"],
        task=task,
        phase=phase,
        ready=phase == "Running" and conditions.get("Ready", {}).get("status") == "True",
        node=spec.get("nodeName"),
        ip=status.get("podIP", ""),
        reason=reason,
    )
