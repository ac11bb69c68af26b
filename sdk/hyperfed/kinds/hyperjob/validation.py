"""Validates a HyperJob, so that members admit every child and every field can take effect."""

from collections.abc import Iterator
from dataclasses import dataclass

from hyperfed.errors import InvalidError
from hyperfed.jsontypes import Json
from hyperfed.kinds.hyperjob.model import HyperJob
from hyperfed.kinds.hyperjob.plugins import check_plugins, check_rendezvous
from hyperfed.kinds.hyperjob.sizing import split_for
from hyperfed.kinds.hyperjob.sizing_rules import check_sizing
from hyperfed.kinds.hyperjob.splitting import (
    RENDEZVOUS_PLUGINS,
    Split,
    may_share_a_cluster,
    split_of,
    static_shares,
)
from hyperfed.kinds.vcjob.child import has_topology
from hyperfed.kinds.vcjob.validation import check_job_spec, warn_of_partial_gang
from hyperfed.manifests.parsing.limits import MAX_CHILDREN
from hyperfed.manifests.parsing.plain import mapping_at, mappings_at
from hyperfed.manifests.validation import workloads
from hyperfed.manifests.validation.annotations import Options, path_of
from hyperfed.manifests.validation.derived_names import Child, check_names
from hyperfed.manifests.validation.report import Report, did_you_mean, show
from hyperfed.manifests.validation.schema import Schema


@dataclass(frozen=True, slots=True)
class _Group:
    path: str
    name: str
    spec: Json
    split: Split | None
    fewest: int
    most: int
    """Its children are from `fewest` to `most`, which differ only when the hub picks the number."""

    def pods(self) -> int:
        counts = [task.get("replicas", 0) for task in self.spec["tasks"]]
        if self.split and self.most:
            counts[self.split.task] = self.split.pods
            return sum(counts)
        return sum(counts) * self.most

    def child(self, index: int) -> Child:
        """Return the child of that index, as large as it can get."""
        pods: list[int | None] = [task.get("replicas", 0) for task in self.spec["tasks"]]
        if split := self.split:
            pods = [None] * len(pods) if index else pods
            static = split.mode == "static"
            pods[split.task] = static_shares(split, self.most)[index] if static else split.pods
        return Child(f"-{self.name}-{index}", self.spec, pods)

    def longest_named(self) -> Iterator[Child]:
        """Yield the children that may have the longest name: first, last, and where digits grow."""
        indexes = (0, 10, 100, self.most - 1)
        return (self.child(index) for index in dict.fromkeys(indexes) if 0 <= index < self.most)


def check_hyperjob(obj: Json, report: Report) -> None:
    options = workloads.check_annotations(obj, report)
    if options.cluster_names:
        report.error(path_of("cluster-names"), "a HyperJob has clusterNames in each replicatedJob")
    spec = mapping_at(obj, "spec")
    torch = check_plugins(mapping_at(spec, "plugins"), report)
    sized = None
    if options.gpus:
        faults = len(report.errors)
        check_sizing(spec, options, torch, report)
        # Its names must be short enough for the most pods, which have one GPU each.
        most, several = max(total.gpus for total in options.gpus), bool(spec.get("plugins"))
        sized = split_for(most, "", options, distributed=several and len(report.errors) == faults)
    domains = spec.get("maxDomains") if report.sound("spec.maxDomains") else None
    sound = report.sound("spec")
    written = list(mappings_at(spec, "replicatedJobs", "spec"))
    checked = (
        _check_group(item, path, domains, report, bool(torch), options, sized)
        for path, item in written
    )
    groups = [group for group in checked if group]
    report.unique((f"{group.path}.name", group.name) for group in groups)
    if not sound or len(groups) < len(written):
        return
    children = sum(group.fewest for group in groups)
    if children > MAX_CHILDREN:
        message = f"{children:,} children are over the limit of {MAX_CHILDREN:,} for a workload"
        report.error(f"{max(groups, key=lambda group: group.fewest).path}.replicas", message)
    elif workloads.check_pod_count(sum(g.pods() for g in groups), "spec.replicatedJobs", report):
        longest = (child for group in groups for child in group.longest_named())
        check_names(obj, longest, report, service=bool(torch))
        _check_pod_name_clashes(groups, report)
    _check_minimums(spec, options, groups, report)
    if torch:
        check_rendezvous(spec, torch, options, report)


def _check_group(
    group: Json,
    path: str,
    domains: int | None,
    report: Report,
    has_torch: bool,
    options: Options,
    sized: Split | None,
) -> _Group | None:
    """`sized` is the largest split that the annotation `gpus` may give it."""
    sound = report.sound(path)
    spec = mapping_at(group, "templateSpec")
    if not check_job_spec(spec, f"{path}.templateSpec", report) or not sound:
        return None
    replicas = group.get("replicas", 1)
    if "splitPolicy" not in group and not sized:
        warn_of_partial_gang(spec, f"{path}.templateSpec", report)
        return _Group(path, group["name"], spec, None, replicas, replicas)
    auto = bool(sized) or group["splitPolicy"]["mode"] == "auto"
    if auto and replicas != 1:
        hint = "the hub picks the number of children; use static to set it yourself"
        report.error(f"{path}.replicas", "must be 1 when splitPolicy.mode is auto", hint)
        return None
    try:
        split = (sized or split_of(group, options.claimed_gpus)) if report.sound(path) else None
    except InvalidError as error:
        for problem in error.problems:
            report.error(f"{path}.{problem.path}", problem.message, problem.hint)
        return None
    if not split:
        return None
    if has_topology(spec) and may_share_a_cluster(spec, has_torch=has_torch):
        domains = None
    parts = split.pods // split.unit
    most = min(parts, domains or MAX_CHILDREN, MAX_CHILDREN) if auto else replicas
    _check_split(spec, split, f"{path}.templateSpec", report)
    if most > 1:
        _check_divided(spec, split, f"{path}.templateSpec", report, has_torch)
    return _Group(path, group["name"], spec, split, replicas, most)


def _check_split(spec: Json, split: Split, path: str, report: Report) -> None:
    """Fields that count pods lose their meaning once the hub sets the counts."""
    if "minSuccess" in spec:
        message = "can't be honoured with splitPolicy: each child would count only its own pods"
        report.error(f"{path}.minSuccess", message)
    if "minPartitions" in spec["tasks"][split.task].get("partitionPolicy", ()):
        where = f"{path}.tasks[{split.task}].partitionPolicy.minPartitions"
        report.warn(where, "has no effect: a split child needs all its pods")
    for where, owner in ((path, spec), *mappings_at(spec, "tasks", path)):
        if "minAvailable" in owner:
            report.warn(f"{where}.minAvailable", "has no effect: a split child needs all its pods")


def _check_divided(spec: Json, split: Split, path: str, report: Report, has_torch: bool) -> None:
    """Every child but the first has the divided task alone."""
    divided = workloads.task_name(spec["tasks"][split.task], split.task)
    for index, (where, task) in enumerate(mappings_at(spec, "tasks", path)):
        targets = task.get("dependsOn", {}).get("name", ())
        if targets and index == split.task:
            message = "holds back only the pods of child 0, where the other tasks run"
            report.warn(f"{where}.dependsOn", message)
        elif divided in targets:
            report.warn(f"{where}.dependsOn", f"waits only for the {divided} pods of child 0")
    for plugin in spec.get("plugins", ()):
        if plugin == "mpi":
            message = "can't be honoured with splitPolicy: every child would need its own master"
            report.error(f"{path}.plugins.mpi", message)
        elif plugin in RENDEZVOUS_PLUGINS and not (has_torch and plugin == "pytorch"):
            message = "would connect only the pods of one child, not those of the whole split"
            hint = (
                "the HyperJob's own pytorch plugin connects all; auto with maxDomains: 1 is whole"
            )
            report.error_unless_stored(f"{path}.plugins.{plugin}", message, hint)


def _check_pod_name_clashes(groups: list[_Group], report: Report) -> None:
    """Group `a` with task `0-w` and group `a-0` with task `w` both have a pod `a-0-0-w-0`."""
    if len(groups) < 2:
        return
    owners: dict[str, _Group] = {}
    for group in groups:
        for position, task in enumerate(group.spec["tasks"]):
            divided = group.split and position == group.split.task
            if not divided and not task.get("replicas"):
                continue
            for index in range(group.most if divided or not group.split else min(group.most, 1)):
                prefix = f"{group.name}-{index}-{workloads.task_name(task, position)}"
                if (other := owners.setdefault(prefix, group)).name != group.name:
                    message = f"its pods would have the names of those of {show(other.name)}"
                    report.error(f"{group.path}.name", message, f"both end in -{prefix}-0")
                    return


def _check_minimums(spec: Json, options: Options, groups: list[_Group], report: Report) -> None:
    most = {group.name: group.most for group in groups}
    children = sum(group.most for group in groups)
    for path, wanted in (
        ("spec.minAvailable", spec.get("minAvailable", 0)),
        (path_of("min-success"), options.min_success or 0),
    ):
        if wanted > children:
            message = f"{wanted} is more than the {children} children"
            report.error(path, message, "it counts children, not pods")
    for name, wanted in options.group_min_available.items():
        path = path_of("group-min-available")
        if name not in most:
            report.error(path, f"there is no group {show(name)}", did_you_mean(name, most))
        elif wanted > most[name]:
            report.error(path, f"{wanted} is more than the {most[name]} children of {name}")
    fewest = sum(group.fewest for group in groups)
    needed = min(spec.get("minAvailable") or fewest, fewest)
    if options.spread_distinct and "maxDomains" in spec and needed > spec["maxDomains"]:
        message = f"is too few for {needed} children that must each have a cluster of their own"
        report.error("spec.maxDomains", message, "hyperfed.io/spread is Distinct")


SCHEMA = Schema(HyperJob, check_hyperjob)
