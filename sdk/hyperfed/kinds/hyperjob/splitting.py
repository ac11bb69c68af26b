"""Computes how a replicatedJob's `splitPolicy` divides its pods among children."""

from collections.abc import Mapping
from dataclasses import dataclass

from hyperfed.errors import InvalidError, Problem
from hyperfed.jsontypes import Json
from hyperfed.kinds.hyperjob.claimed_gpus import CLAIMED_GPUS
from hyperfed.kinds.podsets import claim_refs
from hyperfed.manifests.validation.report import did_you_mean, show
from hyperfed.pods import pod_requests
from hyperfed.quantity import UNIT, accelerators_among, format_quantity, is_extended

RENDEZVOUS_PLUGINS = ("pytorch", "tensorflow", "ray", "hcclrank")

_CLAIMED = "claimed GPUs"


@dataclass(frozen=True, slots=True)
class Split:
    mode: str
    resource: str
    task: int
    """The index of the task that is divided. The others go to child 0."""
    pods: int
    """That task's pods over all children."""
    unit: int = 1
    """The size of its partitions, which stay whole."""


def split_of(group: Json, claimed_gpus: Mapping[str, int] = {}) -> Split | None:
    """Return how a replicatedJob is divided, or None if it isn't.

    `claimed_gpus` is the HyperJob's annotation of that name.
    Raises InvalidError with a path inside the group, though never for a checked HyperJob.
    """
    policy = group.get("splitPolicy")
    if policy is None:
        return None
    tasks = group["templateSpec"]["tasks"]
    requests = [pod_requests(task["template"]["spec"]) for task in tasks]
    named = policy.get("acceleratorType")
    if not any(named in request or accelerators_among(request) for request in requests):
        for task, request in zip(tasks, requests, strict=True):
            if gpus := _claimed(task["template"]["spec"], claimed_gpus, "accelerators" in policy):
                request[named or _CLAIMED] = gpus * UNIT
        named = named or (_CLAIMED if any(_CLAIMED in request for request in requests) else None)
    resource = _resource(named, requests)
    each = [request.get(resource, 0) for request in requests]
    replicas = [task.get("replicas", 0) for task in tasks]
    divided = max((i for i, amount in enumerate(each) if amount), key=replicas.__getitem__)

    own_total = sum(amount * count for amount, count in zip(each, replicas, strict=True))
    others = own_total - each[divided] * replicas[divided]
    total = policy["accelerators"] * UNIT if "accelerators" in policy else own_total
    unit = partition_size(tasks[divided])
    step = each[divided] * unit
    units, rest = divmod(total - others, step)
    fewest = max(group.get("replicas", 1), 1)
    if not rest and units >= fewest:
        return Split(policy["mode"], resource, divided, units * unit, unit)

    message, word = f"{format_quantity(total)} {resource} ", "partition" if unit > 1 else "pod"
    if units < fewest:
        message += f"are too few to give each of {fewest} children" if fewest > 1 else "can't hold"
        message += f" a {word} of {format_quantity(step)}"
        hint = f"the least total is {format_quantity(others + fewest * step)}"
    else:
        message += f"can't be reached with whole {word}s of {format_quantity(step)}"
        below, above = (format_quantity(others + n * step) for n in (units, units + 1))
        hint = f"the nearest totals are {below} and {above}"
    if others:
        message += f", beside the {format_quantity(others)} of the other tasks"
    raise InvalidError([Problem(message, "splitPolicy.accelerators", hint)])


def partition_size(task: Json) -> int:
    size: int = task.get("partitionPolicy", {}).get("partitionSize", 1)
    return size


def may_share_a_cluster(spec: Json, *, has_torch: bool) -> bool:
    """Whether several children of a split can work in one cluster, as topology may require.

    They can't if a plugin connects only a child's own pods.
    """
    plugins = set(spec.get("plugins", ())) - ({"pytorch"} if has_torch else set())
    return plugins.isdisjoint(("mpi", *RENDEZVOUS_PLUGINS))


def _claimed(pod: Json, known: Mapping[str, int], exactly: bool) -> int:
    """The GPUs that a pod gets from templates. Without a total, any number gives the same split."""
    refs = claim_refs("", pod).values()
    templates = [ref.name for ref in refs if ref.kind == "ResourceClaimTemplate"]
    if not (exactly and templates):
        return len(templates)
    if known:
        return sum(known.get(name, 0) for name in templates)
    message = f"needs the number of GPUs that the template {show(templates[0])} asks for"
    hint = f"apply it with the job, or add the annotation {CLAIMED_GPUS}: {templates[0]}=NUMBER"
    raise InvalidError([Problem(message, "splitPolicy.accelerators", hint)])


def _resource(named: str | None, requests: list[dict[str, int]]) -> str:
    requested = {name for request in requests for name in request} - {"pods"}
    extended = sorted(accelerators_among(requested) or filter(is_extended, requested))
    if named and named in requested:
        return named
    if not named and len(extended) == 1:
        return extended[0]
    found = f"the tasks ask for {', '.join(extended[:10]) or 'no accelerator'}"
    if named:
        message, hint = f"no task requests {show(named)}", did_you_mean(named, extended) or found
    else:
        message, hint = "is required unless the tasks ask for exactly one kind", found
    raise InvalidError([Problem(message, "splitPolicy.acceleratorType", hint)])


def static_shares(split: Split, replicas: int) -> list[int]:
    """Return each child's pods of the divided task: as even as possible, larger shares first."""
    share, larger = divmod(split.pods // split.unit, replicas or 1)
    return [(share + (index < larger)) * split.unit for index in range(replicas)]
