"""Reads a JobFlow into a graph of steps."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from graphlib import TopologicalSorter
from typing import Literal

from hyperfed.flows.probe import Probe, probes_in
from hyperfed.jsontypes import Json
from hyperfed.manifests.validation.annotations import read_options

When = Literal["Succeeded", "Failed", "Always"]

_WHEN_WORDS = {"Succeeded": "", "Failed": " (on failure)", "Always": " (always)"}
_TARGETS_SHOWN = 6


@dataclass(frozen=True, slots=True)
class Repeat:
    count: int = 1
    """The number of rounds or, with `until_success`, the most that are run."""
    until_success: bool = False


@dataclass(frozen=True, slots=True)
class Step:
    name: str
    template: str
    targets: tuple[str, ...] = ()
    probes: tuple[Probe, ...] = ()
    """All must pass. A target that has a probe's task needn't end before the step starts."""
    when: When = "Succeeded"
    retries: int = 0
    repeat: Repeat = field(default_factory=Repeat)
    same_cluster_as: str = ""
    replicas: int = 1
    cluster_names: tuple[str, ...] = ()
    split_policy: Json | None = field(default=None, hash=False)
    patch: Json = field(default_factory=dict, hash=False)
    """Part of a VCJob's spec."""

    @property
    def after(self) -> str:
        """What the step waits for, in a few words."""
        more = len(self.targets) - _TARGETS_SHOWN
        targets = ",".join(self.targets[:_TARGETS_SHOWN]) + (f",+{more}" if more > 0 else "")
        if self.probes:
            return f"{targets} ({'; '.join(map(str, self.probes))})"
        return targets and targets + _WHEN_WORDS[self.when]

    @property
    def splits(self) -> bool:
        """Whether it runs as a HyperJob."""
        return self.split_policy is not None or self.replicas != 1


@dataclass(frozen=True, eq=False)
class Flow:
    namespace: str
    name: str
    steps: Mapping[str, Step]
    """The steps by name, in the order in which they were written."""
    uid: str = ""
    generation: int = 1
    retain: bool = True
    """Whether the steps' workloads stay once the flow has succeeded."""
    suspend: bool = False
    annotations: Mapping[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"jobflow {self.namespace}/{self.name}"

    def job_name(self, step: str) -> str:
        return f"{self.name}-{step}"

    @cached_property
    def dependents(self) -> Mapping[str, tuple[str, ...]]:
        """For each step, the steps that wait for it."""
        found: dict[str, list[str]] = {name: [] for name in self.steps}
        for step in self.steps.values():
            for target in step.targets:
                found[target].append(step.name)
        return {name: tuple(names) for name, names in found.items()}

    @cached_property
    def stages(self) -> list[list[Step]]:
        """The steps in stages, each one stage after its latest target, and otherwise as written."""
        depth: dict[str, int] = {}
        graph = {name: step.targets for name, step in self.steps.items()}
        for name in TopologicalSorter(graph).static_order():
            depth[name] = 1 + max((depth[target] for target in graph[name]), default=-1)
        stages: list[list[Step]] = [[] for _ in range(max(depth.values(), default=0) + 1)]
        for name, step in self.steps.items():
            stages[depth[name]].append(step)
        return stages

    @cached_property
    def order(self) -> tuple[str, ...]:
        """The names of the steps in topological order."""
        return tuple(step.name for stage in self.stages for step in stage)


def read_flow(obj: Json) -> Flow:
    """Read a JobFlow that `hyperfed.manifests.check` has passed."""
    metadata, spec = obj["metadata"], obj["spec"]
    annotations = metadata.get("annotations", {})
    return Flow(
        namespace=metadata["namespace"],
        name=metadata.get("name") or metadata["generateName"] + "xxxxx",
        steps={item["name"]: read_step(item) for item in spec["flows"]},
        uid=metadata.get("uid", ""),
        generation=metadata.get("generation", 1),
        retain=spec.get("jobRetainPolicy") != "delete",
        suspend=read_options(annotations).suspend,
        annotations=annotations,
    )


def read_step(item: Json) -> Step:
    depends_on, patch = item.get("dependsOn", {}), item.get("patch", {})
    targets = tuple(dict.fromkeys(depends_on.get("targets", ())))
    repeat = item.get("repeat", 1)
    return Step(
        name=item["name"],
        template=item.get("template") or item["name"],
        targets=targets,
        probes=probes_in(depends_on.get("probe", {})) if targets else (),
        when=item.get("when", "Succeeded"),
        retries=item.get("retries", 0),
        repeat=Repeat(repeat)
        if isinstance(repeat, int)
        else Repeat(repeat["count"], "until" in repeat),
        same_cluster_as=item.get("sameClusterAs", ""),
        replicas=item.get("replicas", 1),
        cluster_names=tuple(item.get("clusterNames", ())),
        split_policy=item.get("splitPolicy"),
        patch=patch.get("jobSpec", patch.get("spec", {})),
    )
