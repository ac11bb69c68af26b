"""Builds the HyperJob that runs a command. It does no I/O, and equal input gives equal output."""

import re
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Unpack

from hyperfed import manifests, marks
from hyperfed.errors import InvalidError, Problem
from hyperfed.jsontypes import Json
from hyperfed.manifests.validation import names
from hyperfed.manifests.validation.annotations import PREFIX
from hyperfed.quantity import parse_quantity
from hyperfed.registry import HYPERJOB
from hyperfed.run import container, torchrun
from hyperfed.run.container import refusal
from hyperfed.run.options import DEFAULT_IMAGE, JobOptions, each_of

_POLICIES = {"on-pod-failure": "Fail", "termination-delay": "30s"}
"""A failing command runs once, and a job that has lost a node soon starts again."""
_DEFAULT_REQUESTS = {"cpu": "1", "memory": "4Gi"}
"""For each GPU, or for a pod without one. A pod that requests nothing is evicted first."""
_LEAST_MEMORY = parse_quantity("1Mi")
_PORTS = range(20_000, 29_000)
_FLAGS = {
    "metadata.name": "--name",
    "metadata.namespace": "--namespace",
    "clusterNames": "--cluster",
    "priorityClassName": "--priority",
    "templateSpec.queue": "--queue",
    ".image": "--image",
    "volumeMounts": "--volume",
    ".env": "--env",
    "containers[0]": "COMMAND",
}
_ANNOTATION = re.compile(rf"{re.escape(PREFIX)}([a-z-]+)")


class RunManifest(NamedTuple):
    manifest: Json
    warnings: list[Problem]


def run_manifest(
    command: Sequence[str],
    *,
    name: str,
    namespace: str | None = None,
    bundle: str = "",
    **options: Unpack[JobOptions],
) -> RunManifest:
    """`bundle` is the digest of a packed folder. Raises InvalidError, which names the flag."""
    if unknown := options.keys() - JobOptions.__annotations__.keys():
        raise TypeError(f"run has no option {min(unknown)!r}")
    if isinstance(command, str) or not (command and command[0]):
        raise refusal("COMMAND", "must be a program and its arguments, each a word of its own")
    requests, per_gpu = _requests(options)
    notes = {
        "gpus": options.get("gpus"),
        **per_gpu,
        "array": options.get("array"),
        "time-limit": options.get("time_limit"),
        **_POLICIES,
    }
    annotations = {PREFIX + key: str(value) for key, value in _given(notes).items()}
    annotations |= {marks.WORKDIR: bundle} if bundle else {}
    task = {"name": "worker", "replicas": 1, "template": {"spec": _pod(command, requests, options)}}
    template = {"queue": options.get("queue"), "priorityClassName": options.get("priority")}
    group = {
        "name": "main",
        "clusterNames": list(dict.fromkeys(each_of(options.get("clusters")))) or None,
        "templateSpec": _given(template | {"tasks": [task]}),
    }
    plugins, advice = _plugins(command, name, options)
    manifest = {
        "apiVersion": HYPERJOB.api_version,
        "kind": HYPERJOB.name,
        "metadata": _given({"name": name, "namespace": namespace, "annotations": annotations}),
        "spec": _given({"plugins": plugins, "replicatedJobs": [_given(group)]}),
    }
    try:
        warnings = manifests.check(manifest)[1]
    except InvalidError as error:
        raise InvalidError(dict.fromkeys(map(_by_flag, error.problems))) from None
    return RunManifest(manifest, [*advice, *map(_by_flag, warnings)])


def _given(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _by_flag(problem: Problem) -> Problem:
    """The user wrote no manifest, so a path in it would mean nothing to them."""
    if found := _ANNOTATION.search(problem.path):
        return replace(problem, path=f"--{found[1]}")
    flag = next((flag for part, flag in _FLAGS.items() if part in problem.path), problem.path)
    return replace(problem, path=flag, hint="" if flag == "--name" else problem.hint)


def _pod(command: Sequence[str], requests: Json, options: JobOptions) -> Json:
    mounts, volumes = container.mounts_and_volumes(options)
    image = options.get("image")
    main = {
        "name": container.CONTAINER,
        "image": DEFAULT_IMAGE if image is None else image,
        "command": container.command_line(command, each_of(options.get("setup"))),
        **container.environment(options),
        "resources": {"requests": requests} if requests else None,
        "volumeMounts": mounts,
    }
    return {"restartPolicy": "Never", "containers": [_given(main)], "volumes": volumes}


def _requests(options: JobOptions) -> tuple[Json, Json]:
    """Return what each pod requests, and the annotations for what each of its GPUs adds."""
    requests, per_gpu, has_gpus = {}, {}, options.get("gpus") is not None
    for resource, for_pod, annotation, for_gpu in (
        ("cpu", options.get("cpu"), "cpus-per-gpu", options.get("cpus_per_gpu")),
        ("memory", options.get("memory"), "memory-per-gpu", options.get("memory_per_gpu")),
    ):
        if for_gpu is not None and (for_pod is not None or not has_gpus):
            raise refusal(f"--{annotation}", f"needs --gpus, and doesn't go with --{resource}")
        if for_pod is not None or not has_gpus:
            requests[resource] = _amount(for_pod, resource, f"--{resource}")
        else:
            per_gpu[annotation] = _amount(for_gpu, resource, f"--{annotation}")
    return requests, per_gpu


def _amount(given: float | str | None, resource: str, flag: str) -> str:
    text = _DEFAULT_REQUESTS[resource] if given is None else str(given)
    if fault := names.quantity(text):
        raise refusal(flag, fault)
    if resource == "memory" and parse_quantity(text) < _LEAST_MEMORY:
        raise refusal(flag, f"{text} is less than a mebibyte", "give it a unit, as in 64Gi")
    return text


def _plugins(
    command: Sequence[str], name: str, options: JobOptions
) -> tuple[Json | None, list[Problem]]:
    arguments = torchrun.torchrun_arguments(command)
    if arguments is None and not options.get("distributed"):
        message = "doesn't start with torchrun, so it gets one pod and none of torchrun's settings"
        advice = Problem(message, "COMMAND", "if it runs torchrun, add --distributed")
        return None, [advice] * torchrun.mentions_torchrun(command)
    if flags := list(torchrun.clashing_flags(arguments or ())):
        message = f"leave out torchrun's {', '.join(flags)}"
        hint = "hyperfed tells torchrun its nodes and where they meet; give the total as --gpus"
        raise refusal("COMMAND", message, hint)
    # In a sandbox all jobs share one machine's ports.
    port = _PORTS[zlib.crc32(name.encode(errors="replace")) % len(_PORTS)]
    return {"pytorch": [f"--port={port}"]}, []
