"""Plans as they travel to a client."""

from collections.abc import Iterable

import orjson

from hyperfed.v1 import controller_pb2 as pb
from hyperfed_hub.explain import Explanation
from hyperfed_hub.preview import Preview


def plan_messages(previews: Iterable[Preview]) -> list[pb.WorkloadPlan]:
    return [_plan_message(item) for item in previews]


def _plan_message(item: Preview) -> pb.WorkloadPlan:
    workload, why = item.workload, item.explanation or Explanation("")
    return pb.WorkloadPlan(
        kind=workload.kind.name,
        namespace=workload.namespace,
        name=workload.name,
        placed=item.placed,
        children=[
            pb.PlannedChild(
                name=child.name,
                cluster=child.cluster,
                pods=child.template.pods,
                manifest=orjson.dumps(manifest),
            )
            for child, manifest in item.children
        ],
        reasons=[pb.ClusterReason(**reason._asdict()) for reason in why.reasons],
        message=why.message,
        hints=why.hints,
        unmodelled=item.unmodelled,
    )
