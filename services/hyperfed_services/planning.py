"""Answers `plan` on the live fleet."""

import time

from hyperfed.v1 import controller_pb2 as pb
from hyperfed.v1 import controller_pb2_grpc as pb_grpc
from hyperfed_hub.preview import preview
from hyperfed_hub.scheduler import Scheduler
from hyperfed_services.api.writer import Writer, checked
from hyperfed_services.plan_messages import plan_messages
from hyperfed_services.rpc import Context, problem_messages


class Planning(pb_grpc.ControllerServiceServicer):
    def __init__(self, scheduler: Scheduler, writer: Writer) -> None:
        self._scheduler, self._writer = scheduler, writer

    async def Plan(self, request: pb.PlanRequest, context: Context) -> pb.PlanResponse:
        objects, warnings = await checked(request.objects)
        changes = self._writer.rehearse(objects, restart=True)
        scheduler, as_stored = self._scheduler, [change.new.object for change in changes]
        previews = preview(scheduler.state, as_stored, time.time(), scheduler.holds)
        return pb.PlanResponse(
            workloads=plan_messages(previews), warnings=problem_messages(warnings)
        )
