"""Reads Volcano's HyperJob. `hyperfed.kinds.workload` turns its groups into VCJobs."""

from typing import TYPE_CHECKING

from hyperfed.jsontypes import Json
from hyperfed.kinds.adapter import KindAdapter
from hyperfed.kinds.components import items_at, root
from hyperfed.kinds.gpu_size import usual_size
from hyperfed.kinds.hyperjob.sizing import sized_spec
from hyperfed.kinds.hyperjob.splitting import split_of
from hyperfed.kinds.parts import Component, Path, Scale
from hyperfed.kinds.paths import edited
from hyperfed.kinds.phases import State, status_of
from hyperfed.kinds.vcjob.adapter import tasks, volcano_state
from hyperfed.manifests.validation.annotations import read_options

if TYPE_CHECKING:
    from hyperfed.manifests.validation.schema import Schema


def _replicated_vcjob(obj: Json, at: Path, group: Json) -> Component:
    claimed = read_options(obj["metadata"].get("annotations")).claimed_gpus
    split, copies = split_of(group, claimed), Scale.of(group.get("replicas"))

    def count(position: int, replicas: int) -> int:
        if not split:
            return replicas * copies.now
        if split.mode != "auto" and not copies.now:
            return 0
        return split.pods if position == split.task else replicas

    children = tuple(tasks(obj, (*at, "templateSpec"), count))
    shown = None if split and split.mode == "auto" else copies
    return Component(group["name"], "Job", None, children, shown)


def _in_usual_size(obj: Json) -> Json:
    options = read_options(obj["metadata"].get("annotations"))
    if not options.gpus:
        return obj
    size = usual_size(options.gpus[0], distributed=bool(obj["spec"].get("plugins")))
    at = "spec", "replicatedJobs", 0, "templateSpec"
    sized: Json = edited(obj, at, lambda spec: sized_spec(spec, size, options))
    return sized


class HyperJobAdapter(KindAdapter):
    operator = "Volcano"
    runs_as_vcjobs = True

    def schema(self) -> "Schema":
        from hyperfed.kinds.hyperjob.validation import SCHEMA

        return SCHEMA

    def components(self, obj: Json) -> Component:
        obj = _in_usual_size(obj)
        groups = items_at(obj, "spec", "replicatedJobs")
        return root(obj, (_replicated_vcjob(obj, *group) for group in groups))

    def caveat(self, obj: Json) -> str:
        totals = read_options(obj["metadata"].get("annotations")).gpus
        varies = len(totals) > 1 or (totals and totals[0].gpus > 1 and obj["spec"].get("plugins"))
        return f"the hub picks its pods, for {' or '.join(map(str, totals))} GPUs" if varies else ""

    def state(self, obj: Json) -> State:
        return volcano_state(status_of(obj))
