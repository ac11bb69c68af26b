"""Learns a child's GPU type from its agent's report, where the record can't tell.

An adopted child has no type, and no node affinity for it. One that was placed on an autoscaler's
future nodes may have only the beginning of a type, such as `A100` for nodes that turn out to be
`A100-80GB`.
"""

from collections import Counter
from dataclasses import replace

from hyperfed.gpu_types import acceptable
from hyperfed.quantity import accelerators_among
from hyperfed_hub.assignments.gpu_nodes import domains_of, gpu_nodes
from hyperfed_hub.lifecycle.context import WorkloadContext
from hyperfed_hub.model.records import Child, Stage
from hyperfed_hub.model.reports import ChildReport


class GpuTypes(WorkloadContext):
    def learn(self) -> None:
        for child in filter(self.heard_from, self.in_stage(Stage.CREATED)):
            report, template = self.report(child), child.template
            if report and template.gpu_pod_sets and (gpu_type := self._found(child, report)):
                table = self.members[child.cluster].table
                within = domains_of(child, table)
                nodes = child.gpu_nodes or gpu_nodes(
                    table, gpu_type, [report.usage], len(self.txn.children), within
                )
                typed = template.with_gpu_type(gpu_type)
                self.txn.put(replace(child, template=typed, gpu_nodes=nodes))

    def _found(self, child: Child, report: ChildReport) -> str:
        member, template = self.members[child.cluster], child.template
        table = member.table
        if table.gpu_types.get(template.gpu_type, 0) & table.real:
            return ""
        wanted = (template.gpu_type,) if template.gpu_type else template.gpu_types
        possible = acceptable(wanted, table.gpu_types)
        usage = report.usage
        # A launcher may be on a node of any type.
        names = [name for name, used in usage.items() if accelerators_among(used)] or usage
        types = Counter(table.nodes[table.position[n]].gpu_type for n in names if n in member.nodes)
        if seen := [name for name, _ in types.most_common() if name in possible]:
            return seen[0]
        if template.gpu_type:
            return ""
        if report.gpu_type:
            return report.gpu_type if report.gpu_type in possible else ""
        return possible[0] if len(possible) == 1 else ""
