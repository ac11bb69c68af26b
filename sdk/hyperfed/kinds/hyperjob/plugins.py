"""Reads and validates a HyperJob's own plugins, which connect its pods across children."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from hyperfed.jsontypes import Json
from hyperfed.manifests.parsing.plain import mappings_at
from hyperfed.manifests.validation.annotations import Options, parse_duration, path_of
from hyperfed.manifests.validation.report import Report, at, did_you_mean, show
from hyperfed.manifests.validation.workloads import task_name

_NAMES = ("env", "pytorch")
_DEVICES = ("auto", "cpu", "gpu", "xpu")
_LAUNCHER = re.compile(r"\btorchrun\b|torch\.distributed\.(run|launch)\b")
_OVERRIDING = re.compile(
    r"--standalone\b|--rdzv[-_](backend|endpoint|id)\b|--nnodes[= ]+\d+|\$[({]?RANK\b"
)


@dataclass(frozen=True, slots=True)
class Torch:
    """The flags of the `pytorch` plugin."""

    port: int = 29400
    nproc_per_node: str = ""
    """Empty for as many as a container has accelerators."""
    tasks: tuple[str, ...] = ()
    timeout: int = 900

    def includes(self, task: str) -> bool:
        return not self.tasks or task in self.tasks


def _whole(text: str, most: int) -> int:
    if not (re.fullmatch(r"[0-9]{1,9}", text) and 1 <= int(text) <= most):
        raise ValueError(f"must be a number from 1 to {most}")
    return int(text)


def _seconds(text: str) -> int:
    if not 1 <= (seconds := parse_duration(text)) <= 86400:
        raise ValueError("must be from 1s to 24h")
    return int(seconds)


_FLAGS = {
    "--port": lambda text: _whole(text, 65535),
    "--nproc-per-node": lambda text: text if text in _DEVICES else str(_whole(text, 1024)),
    "--tasks": lambda text: tuple(text.split(",")),
    "--timeout": _seconds,
}


def read_torch(flags: Sequence[str], report: Report | None = None) -> Torch:
    """Read the plugin's flags. Like Volcano, it takes both `--port=1` and `--port`, `1`."""
    report = report or Report()
    values: dict[str, Any] = {}
    words = enumerate(flags)
    for position, word in words:
        path = f"spec.plugins.pytorch[{position}]"
        flag, equals, text = word.partition("=")
        if flag not in _FLAGS:
            hint = did_you_mean(flag, _FLAGS) or f"the flags are {', '.join(_FLAGS)}"
            report.error(path, f"{show(flag)} is not a flag of this plugin", hint)
        elif not (text := text if equals else next(words, (0, ""))[1]):
            report.error(path, f"{flag} needs a value")
        else:
            try:
                values[flag[2:].replace("-", "_")] = _FLAGS[flag](text)
            except ValueError as error:
                report.error(path, f"{flag} {error}")
    return Torch(**values)


def check_plugins(plugins: Json, report: Report) -> Torch | None:
    for name in plugins:
        if name not in _NAMES:
            hint = did_you_mean(name, _NAMES) or "Volcano's plugins go in templateSpec"
            report.error(at("spec.plugins", name), "is not a HyperJob plugin", hint)
    if not report.sound("spec.plugins"):
        return None
    if plugins.get("env"):
        report.error("spec.plugins.env", "takes no flags")
    return read_torch(plugins["pytorch"] or (), report) if "pytorch" in plugins else None


def check_rendezvous(spec: Json, torch: Torch, options: Options, report: Report) -> None:
    """Refuse what would keep the pods of a well-formed HyperJob from forming a process group."""
    why = "the pytorch plugin's process group needs every pod"
    children = sum(group.get("replicas", 1) for group in spec["replicatedJobs"])
    if 0 < spec.get("minAvailable", 0) < children:
        report.error("spec.minAvailable", f"must be all {children} children", why)
    if options.elastic:
        report.error(path_of("elastic"), "can't be honoured", why)
    tasks = list(_tasks(spec))
    names = {name: None for _, name, _ in tasks}
    for name in torch.tasks:
        if name not in names:
            message = f"--tasks has {show(name)}, which no task is called"
            report.error("spec.plugins.pytorch", message, did_you_mean(name, names))
    for path, name, pod in tasks:
        if torch.includes(name):
            _check_pod(pod, path, report)


def _tasks(spec: Json) -> Iterator[tuple[str, str, Json]]:
    for path, group in mappings_at(spec, "replicatedJobs", "spec"):
        tasks = mappings_at(group["templateSpec"], "tasks", f"{path}.templateSpec")
        for position, (where, task) in enumerate(tasks):
            yield f"{where}.template.spec", task_name(task, position), task["template"]["spec"]


def _check_pod(pod: Json, path: str, report: Report) -> None:
    for field in ("hostname", "subdomain"):
        if pod.get(field):
            report.error(f"{path}.{field}", "can't be set: the pytorch plugin finds pods by name")
    for where, container in mappings_at(pod, "containers", path):
        line = " ".join(map(str, (*container.get("command", ()), *container.get("args", ()))))
        if _LAUNCHER.search(line) and (found := _OVERRIDING.search(line)):
            message = f"its command has {found[0]}, which gets in the way of the pytorch plugin"
            report.warn(where, message, "torchrun needs no flags for its rendezvous")
