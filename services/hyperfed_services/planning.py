"""Answers `plan` on the live fleet."""

import time
from itertools import accumulate

import orjson

from hyperfed.errors import InvalidError
from hyperfed.manifests.limits import MAX_FILE_BYTES, MIB
from hyperfed.v1 import controller_pb2 as pb
from hyperfed.v1 import controller_pb2_grpc as pb_grpc
from hyperfed_hub.preview import Preview, preview
from hyperfed_hub.scheduler import Scheduler
from hyperfed_services.api.writer import Writer, checked
from hyperfed_services.plan_messages import plan_messages
from hyperfed_services.rpc import Context, problem_messages


def _check_size(previews: list[Preview]) -> None:
    """Every child comes with its manifest, so a plan can be a thousand times its input."""
    sizes = (len(orjson.dumps(manifest)) for item in previews for _, manifest in item.children)
    if any(total > MAX_FILE_BYTES for total in accumulate(sizes)):
        raise InvalidError(
            f"the children's manifests make this plan larger than {MAX_FILE_BYTES // MIB} MiB; "
            "plan fewer children, or use a dry run of apply"
        )


class Planning(pb_grpc.ControllerServiceServicer):
    def __init__(self, scheduler: Scheduler, writer: Writer) -> None:
        self._scheduler, self._writer = scheduler, writer

    async def Plan(self, request: pb.PlanRequest, context: Context) -> pb.PlanResponse:
        objects, warnings = await checked(request.objects)
        changes = self._writer.rehearse(objects, restart=True)
        scheduler, as_stored = self._scheduler, [change.new.object for change in changes]
        previews = preview(scheduler.state, as_stored, time.time(), scheduler.holds)
        _check_size(previews)
        return pb.PlanResponse(
            workloads=plan_messages(previews), warnings=problem_messages(warnings)
        )
