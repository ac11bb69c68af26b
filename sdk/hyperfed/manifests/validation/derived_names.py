"""Checks the names that the hub and the members' operators derive from a workload's name."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from hyperfed.jsontypes import Json
from hyperfed.manifests.validation.metadata import GENERATED, given_name
from hyperfed.manifests.validation.names import MAX_LABEL
from hyperfed.manifests.validation.report import Report, show
from hyperfed.manifests.validation.workloads import task_name

_PLUGINS_WITH_SERVICE = ("svc", "pytorch", "tensorflow", "mpi", "ray")
_VOLUME_SUFFIX = "-" + "x" * 12


class Child(NamedTuple):
    suffix: str
    """What its name adds to the workload's."""
    spec: Json
    pods: Sequence[int | None]
    """For each task of the spec, how many pods it has, or None if the child lacks that task."""


def _suffixes(child: Child) -> Iterator[tuple[str, str]]:
    position = 0
    for index, (task, pods) in enumerate(zip(child.spec["tasks"], child.pods, strict=True)):
        if pods is not None:
            # Volcano's admission measures the name with the task's position in place of an index.
            yield f"{child.suffix}-{task_name(task, index)}-{max(pods - 1, position)}", "pod"
            position += 1
    if child.spec.get("volumes"):
        yield child.suffix + _VOLUME_SUFFIX, "volume"


def check_names(
    obj: Json, children: Iterable[Child], report: Report, *, service: bool = False
) -> None:
    path, name = given_name(obj)
    if not name or not report.sound(path):
        return
    longest, what = "", "label"
    volumes = False
    for child in children:
        longest, what = max([(longest, what), *_suffixes(child)], key=lambda pair: len(pair[0]))
        service |= any(plugin in child.spec.get("plugins", ()) for plugin in _PLUGINS_WITH_SERVICE)
        volumes |= bool(child.spec.get("volumes"))

    if len(name + longest) > MAX_LABEL:
        random = len(GENERATED) if path.endswith("generateName") else 0
        allowed = MAX_LABEL - len(longest) - random
        advice = f"at most {allowed} are allowed" if allowed > 0 else "no name is short enough"
        report.error(
            path,
            f"has {len(name) - random} characters, and {advice}: the {what} name "
            f"{show(name + longest)} would be longer than {MAX_LABEL}",
            "shorter names of groups and tasks leave more room" if longest else "",
        )
    if "." in name and (service or volumes):
        report.error(
            path, f"can't have a dot, since it names a {'Service' if service else 'volume'}"
        )
    if service and name[0].isdigit():
        report.error(path, "must start with a letter, since the svc plugin names a Service by it")


def check_derived(
    obj: Json,
    suffixes: Iterable[str],
    report: Report,
    *,
    service: bool = False,
    dots: bool = True,
    most: int = MAX_LABEL,
) -> None:
    """Check a name to which an operator appends `suffixes`, within `most` characters in all."""
    path, name = given_name(obj)
    if not name or not report.sound(path):
        return
    longest = max(suffixes, key=len, default="")
    if len(name + longest) > most:
        random = len(GENERATED) if path.endswith("generateName") else 0
        allowed = most - len(longest) - random
        advice = f"at most {allowed} are allowed" if allowed > 0 else "no name is short enough"
        why = f"the derived name {show(name + longest)} would be longer than {most}"
        why = why if longest else f"the names of a {obj['kind']}'s parts are made from it"
        report.error(path, f"has {len(name) - random} characters, and {advice}: {why}")
    if "." in name and (service or not dots):
        report.error(path, f"can't have a dot, since it names a {'Service' if service else 'host'}")
    if service and name[0].isdigit():
        report.error(path, "must start with a letter, since it names a Service")
