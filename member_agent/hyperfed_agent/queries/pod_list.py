"""Answers the hub's query for the pods of many workloads at once, as `get pods` shows them."""

from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator

import orjson

from hyperfed.errors import UnavailableError
from hyperfed.jsontypes import Json
from hyperfed.kube import KubeClient
from hyperfed.shortening import shortened
from hyperfed.v1 import inquiry_pb2 as pb
from hyperfed_agent.core.core import Core
from hyperfed_agent.core.model import Attempt, Ref
from hyperfed_agent.queries.pods import pages, selectors

_FEW_ATTEMPTS = 4
"""The pods of more are found in one list of their namespace, and not in a list for each."""
_METADATA = ("name", "uid", "labels", "creationTimestamp", "deletionTimestamp")
_CONTAINER = ("name", "image", "resources", "restartPolicy")
_CONTAINER_STATUS = ("name", "ready", "started", "restartCount", "state", "lastState")
_STATUS = ("phase", "reason", "message", "podIP", "hostIP", "startTime", "conditions")

_Wanted = dict[str, tuple[Attempt, Ref, str]]
"""By a pod's name: its attempt, that attempt's object, and its task."""


async def answer_pod_list(
    core: Core, client: KubeClient, question: pb.PodListQuestion
) -> AsyncGenerator[pb.Answer]:
    if not core.synced:
        raise UnavailableError("it has yet to read its cluster")
    namespaces: dict[str, _Wanted] = defaultdict(dict)
    for attempt in core.attempts_of(set(question.workload_uids)):
        if made := core.pod_tasks(attempt):
            ref, tasks = made
            for name in tasks.keys() & {question.pod} if question.pod else tasks:
                namespaces[ref.namespace][name] = attempt, ref, tasks[name]
    for namespace, wanted in namespaces.items():
        for choice in list(_choices(wanted)):
            async for page in pages(client, namespace, choice):
                ours = (obj for obj in page if obj["metadata"]["name"] in wanted)
                if pods := [_listed(obj, *wanted.pop(obj["metadata"]["name"])) for obj in ours]:
                    yield pb.Answer(pod_list=pb.PodListAnswer(pods=pods))
                if not wanted:
                    break
            if not wanted:
                break


def _choices(wanted: _Wanted) -> Iterator[dict[str, str]]:
    """The lists that have these pods, the narrowest first."""
    attempts = {(attempt, ref) for attempt, ref, _ in wanted.values()}
    if len(wanted) == 1:
        yield {"fieldSelector": f"metadata.name={next(iter(wanted))}"}
    elif len(attempts) > _FEW_ATTEMPTS:
        yield {}
    else:
        labels = {selector for each in attempts for selector in selectors(*each)}
        yield from ({"labelSelector": selector} for selector in sorted(labels, reverse=True))


def _only(obj: Json, fields: tuple[str, ...]) -> Json:
    return {field: obj[field] for field in fields if field in obj}


def _listed(obj: Json, attempt: Attempt, ref: Ref, task: str) -> pb.WorkloadPod:
    """It leaves out annotations, commands and variables, to which a member may add its secrets."""
    given = obj.get("status") or {}
    spec, status = _only(obj["spec"], ("nodeName",)), _only(given, _STATUS)
    for field in {"containers", "initContainers"} & obj["spec"].keys():
        spec[field] = [_only(each, _CONTAINER) for each in obj["spec"][field]]
    for field in {"containerStatuses", "initContainerStatuses"} & given.keys():
        status[field] = [_only(each, _CONTAINER_STATUS) for each in given[field]]
    for condition in status.get("conditions") or ():
        if "message" in condition:
            condition["message"] = shortened(condition["message"])
    pod: Json = {"metadata": _only(obj["metadata"], _METADATA), "spec": spec, "status": status}
    pod |= {"child": ref.name, "attempt": attempt.attempt, "task": task}
    return pb.WorkloadPod(workload_uid=attempt.workload_uid, object=orjson.dumps(pod))
