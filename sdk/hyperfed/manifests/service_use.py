"""Warns of jobs that won't reach a Service, since its name resolves only in its own cluster."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property

from hyperfed import registry
from hyperfed.errors import Problem
from hyperfed.jsontypes import Json
from hyperfed.kinds.podsets import Ref
from hyperfed.kinds.services import ServiceIndex
from hyperfed.kinds.workload import Workload
from hyperfed.manifests.validation.annotations import PREFIX

_WORD = re.compile(r"(?<![-\w.])[a-z][-a-z0-9.]{0,252}(?P<port>:[0-9])?")
_MOST_TEXT = 64 << 10
_RAY = (registry.RAYCLUSTER, registry.RAYJOB)
_NAMED_AFTER_JOB = (registry.JOBSET, registry.LEADER_WORKER_SET)


def _texts(workload: Workload) -> Iterator[str]:
    for group in workload.groups.values():
        for pod in group.template.job.pod_specs():
            for container in (*pod.get("initContainers", ()), *pod.get("containers", ())):
                yield from (*container.get("command", ()), *container.get("args", ()))
                yield from (variable.get("value", "") for variable in container.get("env", ()))


def hosts_named_by(workload: Workload) -> list[str]:
    """The names of the Services of its namespace that its commands and variables may mean."""
    found: dict[str, None] = {}
    text = "\n".join(each for each in _texts(workload) if isinstance(each, str))[:_MOST_TEXT]
    for match in _WORD.finditer(text):
        before = text[max(match.start() - 2, 0) : match.start()]
        labels = match[0].partition(":")[0].split(".")
        if workload.namespace in labels[1:3]:
            found[labels[labels.index(workload.namespace, 1) - 1]] = None
        elif len(labels) <= 2 and (match["port"] or before == "//"):
            found[labels[-1]] = None
        elif len(labels) == 1 and not text[match.end() : match.end() + 1].strip("\n"):
            # A whole value, or a flag's.
            found |= dict.fromkeys(labels if before[-1:] in ("", "\n", "=") else ())
    return list(found)


def may_make_service(obj: Json) -> bool:
    """Whether a workload's operator may give it a Service. This saves reading most workloads."""
    kind, spec = registry.kind_of(obj), obj.get("spec", {})
    if kind is registry.HYPERJOB:
        return any(_svc_arguments(g["templateSpec"]) is not None for g in spec["replicatedJobs"])
    return kind in (*_RAY, *_NAMED_AFTER_JOB) or _svc_arguments(spec) is not None


def _operators_services(workload: Workload) -> Iterator[str]:
    for group in workload.groups.values():
        template = group.template
        if template.kind in _RAY:
            yield f"{workload.name}-head-svc"
        elif template.kind in _NAMED_AFTER_JOB or _svc_arguments(template.spec) is not None:
            yield group.object_name(0)


def _svc_arguments(spec: Json) -> list[str] | None:
    plugins = spec.get("plugins")
    return (plugins["svc"] or []) if isinstance(plugins, dict) and "svc" in plugins else None


def _selected(workload: Workload, services: ServiceIndex) -> list[Ref]:
    groups = workload.groups.values()
    return [ref for g in groups for ref in services.selecting(g.template, g.object_name(0))]


def _follows(one: Workload, other: Workload) -> bool:
    target = one.options.same_cluster_as
    return bool(target and target.name == other.name and other.kind.key in target.kinds)


class ServiceUse:
    """`workloads` gives those that may have a Service. It is called once a job names a host."""

    def __init__(self, services: ServiceIndex, workloads: Callable[[], Iterable[Workload]]) -> None:
        self._services, self._workloads = services, workloads

    @cached_property
    def _owners(self) -> dict[tuple[str, str], list[Workload]]:
        owners: dict[tuple[str, str], list[Workload]] = {}
        for workload in self._workloads():
            selected = (ref.name for ref in _selected(workload, self._services))
            for name in {*selected, *_operators_services(workload)}:
                owners.setdefault((workload.namespace, name), []).append(workload)
        return owners

    def suggestion(self, workload: Workload, hosts: Sequence[str]) -> Problem | None:
        """Suggest `same-cluster-as` if one of the hosts is another workload's Service."""
        for host in () if workload.options.same_cluster_as else hosts:
            owners = self._owners.get((workload.namespace, host), [])
            own = workload.kind, workload.name
            if not owners or any((o.kind, o.name) == own or _follows(o, workload) for o in owners):
                continue
            owner = f"{owners[0].kind.key}/{owners[0].name}"
            message = f"names the Service {host} of {owner}, which may run in another cluster"
            return Problem(message, "spec", f"add the annotation {PREFIX}same-cluster-as: {owner}")
        return None

    def isolation(self, workload: Workload) -> Problem | None:
        """Warn if Volcano's NetworkPolicy will keep a Service's clients out."""
        for group in workload.groups.values():
            arguments = _svc_arguments(group.template.spec)
            if arguments is None or any("disable-network-policy" in each for each in arguments):
                continue
            for ref in self._services.selecting(group.template, group.object_name(0)):
                message = f"the svc plugin lets no other job's pods through the Service {ref.name}"
                return Problem(message, "spec", "give svc the argument --disable-network-policy")
        return None
