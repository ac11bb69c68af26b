"""Encodes and reads the stored records of flows and their steps."""

from collections.abc import Mapping

import orjson
from pydantic import TypeAdapter

from hyperfed import marks
from hyperfed.jsontypes import Json
from hyperfed.registry import JOBFLOW
from hyperfed_hub.flows.records import FlowRecord, State, StepRecord, restored_flow, restored_step
from hyperfed_services.store import format as fmt
from hyperfed_services.store.format import Stored
from hyperfed_services.store.listers import Listers

_FLOW, _STEP = TypeAdapter(FlowRecord), TypeAdapter(StepRecord)


def flow_key(uid: str) -> str:
    return fmt.key(fmt.FLOWS, uid)


def step_key(uid: str, step: str) -> str:
    return fmt.key(fmt.STEPS, uid, step)


def encode_flow(record: FlowRecord) -> bytes:
    return fmt.encode(orjson.Fragment(_FLOW.dump_json(record, exclude_defaults=True)))


def encode_step(record: StepRecord) -> bytes:
    return fmt.encode(orjson.Fragment(_STEP.dump_json(record, exclude_defaults=True)))


def decode_step(data: Json) -> StepRecord:
    return _STEP.validate_python(data)


def flow_record(listers: Listers, uid: str) -> FlowRecord:
    """A flow has none stored until it ends."""
    return _FLOW.validate_python(listers.flows.get(uid, {}))


def has_records(listers: Listers, uid: str) -> bool:
    steps = listers.steps
    return uid in listers.flows or any(path.startswith(f"{uid}/") for path in steps)


def encode_restored_flow(uid: str, backup: Mapping[str, bytes]) -> bytes:
    value = backup.get(flow_key(uid))
    return encode_flow(restored_flow(_FLOW.validate_python(fmt.decode(value) if value else {})))


def encode_restored_step(value: bytes) -> bytes:
    return encode_step(restored_step(decode_step(fmt.decode(value))))


def step_record(listers: Listers, uid: str, step: str) -> StepRecord:
    return decode_step(listers.steps.get(f"{uid}/{step}", {}))


def end_unrecorded(listers: Listers, job: Stored) -> bool:
    """Whether it is a step's workload that has ended, and its flow has yet to note how."""
    placement, (namespace, name) = listers.placements.get(job.uid), job.name
    owner = job.object["metadata"].get("labels", {}).get(marks.FLOW, "").partition(".")[2]
    flow = listers.objects[JOBFLOW].get((namespace, owner))
    if not (flow and placement and placement.outcome):
        return False
    record = step_record(listers, flow.uid, name.removeprefix(f"{owner}-"))
    return record.state is State.STARTED and bool(record.latest and record.latest.uid == job.uid)


def latest_jobs(listers: Listers, flow: Stored) -> list[Stored]:
    """The latest job of each step, unless that has been deleted."""
    steps = flow.object["spec"].get("flows") or ()
    launches = (step_record(listers, flow.uid, step["name"]).latest for step in steps)
    return [job for launch in launches if launch and (job := listers.workloads.get(launch.uid))]
