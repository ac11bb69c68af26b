"""Learns a child's GPU type from the nodes that its pods are on, where the record can't tell.

An adopted child has no type. One that was placed on an autoscaler's future nodes may have only the
beginning of one, such as `A100` for nodes that turn out to be `A100-80GB`.
"""

from collections import Counter
from dataclasses import replace

from hyperfed.gpu_types import acceptable
from hyperfed.quantity import accelerators_among
from hyperfed_hub.lifecycle.context import WorkloadContext
from hyperfed_hub.model.records import Child, Stage


class GpuTypes(WorkloadContext):
    def learn(self) -> None:
        for child in filter(self.heard_from, self.in_stage(Stage.CREATED)):
            if child.template.gpu_pod_sets and (gpu_type := self._found(child)):
                self.txn.put(replace(child, template=child.template.with_gpu_type(gpu_type)))

    def _found(self, child: Child) -> str:
        member, template, report = self.members[child.cluster], child.template, self.report(child)
        table = member.table
        if table.gpu_types.get(template.gpu_type, 0) & table.real:
            return ""
        wanted = (template.gpu_type,) if template.gpu_type else template.gpu_types
        possible = acceptable(wanted, table.gpu_types)
        usage = report.usage if report else {}
        # A launcher may be on a node of any type.
        names = [name for name, used in usage.items() if accelerators_among(used)] or usage
        types = Counter(table.nodes[table.position[n]].gpu_type for n in names if n in member.nodes)
        if seen := [name for name, _ in types.most_common() if name in possible]:
            return seen[0]
        return possible[0] if len(possible) == 1 and not template.gpu_type else ""
