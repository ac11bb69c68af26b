"""Decides a flow's next writes from its records and its steps' workloads.

It looks only at the steps that it is given, so its cost doesn't depend on the rest of the flow.
Each `Move` is one atomic write, and it is safe to stop after any of them. After storing one, the
caller asks again for the steps in `Progress.affected_by`.
"""

import uuid
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from hyperfed import marks
from hyperfed.flows import Flow, Step, read_probes
from hyperfed.jsontypes import Json
from hyperfed_hub.flows.context import FlowContext, Job
from hyperfed_hub.flows.gates import Cause, Skip, Start, Vacate, Wait, gate, skipped_after
from hyperfed_hub.flows.progress import Progress
from hyperfed_hub.flows.records import FlowRecord, Launch, State, StepRecord
from hyperfed_hub.model.records import Outcome
from hyperfed_hub.model.text import counted, listed, timestamp

_HISTORY = 20


@dataclass(frozen=True, slots=True)
class Move:
    step: str
    record: StepRecord | None = None
    create: Json | None = None
    remove: str = ""
    """The UID of a workload."""
    patch: Json | None = None
    """A merge patch for the workload of `record`."""


@dataclass(slots=True)
class Advance:
    moves: list[Move] = field(default_factory=list)
    waits: dict[str, Cause] = field(default_factory=dict)
    record: FlowRecord | None = None
    """The flow's own, if it changes. Then there are no moves."""


def advance(progress: Progress, steps: Iterable[str], world: FlowContext, now: float) -> Advance:
    record = progress.record
    if not (record.outcome or progress.unfinished):
        return Advance(record=FlowRecord(record.run, _outcome(progress, now)))
    if record.held and marks.SUSPEND in progress.flow.annotations:
        return Advance(record=replace(record, held=False))
    result = Advance()
    for name in steps:
        decision = _decide(progress, name, world, now)
        if isinstance(decision, Wait):
            result.waits[name] = decision.cause
        elif decision:
            result.moves.append(decision)
    result.moves += list(_skipped_with(progress, result.moves))
    return result


def _decide(progress: Progress, name: str, world: FlowContext, now: float) -> Move | Wait | None:
    flow, record, outcome = progress.flow, progress.of(name), progress.record.outcome
    if record.state is State.STARTED:
        return _follow(progress, name, world, now)
    if outcome:
        spent = outcome.type == "Completed" and not flow.retain and record.latest
        return Move(name, remove=spent.uid) if spent and world.job(spent.uid) else None
    if record.state.ended or name not in flow.steps:
        return None
    match gate(progress, flow.steps[name], world):
        case Start(workload):
            return _start(flow, flow.steps[name], record, workload, now)
        case Vacate(uid):
            return Move(name, remove=uid)
        case Skip(message, missed):
            return Move(name, replace(record, state=State.SKIPPED, message=message, missed=missed))
        case wait:
            return wait


def _start(flow: Flow, step: Step, record: StepRecord, workload: Json, now: float) -> Move:
    # Derived, so that after a restore the step adopts the job that a member already has.
    uid = str(uuid.uuid5(uuid.NAMESPACE_OID, f"{flow.uid}/{step.name}/{record.launches}"))
    metadata = workload["metadata"] | {
        "uid": uid,
        "generation": 1,
        "creationTimestamp": timestamp(now),
    }
    probes = read_probes(metadata["annotations"])
    launch = Launch(uid, workload["kind"], step.template, now, (("Pending", now),), probes=probes)
    started = replace(
        record,
        state=State.STARTED,
        launches=record.launches + 1,
        latest=launch,
        began=now if record.began is None else record.began,
        message="",
    )
    return Move(step.name, started, create=workload | {"metadata": metadata})


def _follow(progress: Progress, name: str, world: FlowContext, now: float) -> Move | None:
    flow, record = progress.flow, progress.of(name)
    assert record.latest
    step, job = flow.steps.get(name), world.job(record.latest.uid)
    if job is None:
        # Whoever deleted it wanted it stopped, so it isn't retried.
        return Move(name, _cut_short(record, "its job was deleted before it ended", now))
    launch = _seen(record.latest, job, now)
    if outcome := job.placement.outcome:
        launch = replace(launch, ended=outcome.at, pods=job.pods, suspended=False)
        return Move(name, _after(replace(record, latest=launch), step, outcome))
    if step is None:
        return Move(
            name, _cut_short(record, "it was removed from the flow", now), remove=launch.uid
        )
    patch = None
    suspends = flow.suspend and not (launch.suspended or job.suspended)
    if suspends or (launch.suspended and not (flow.suspend or progress.record.held)):
        launch = replace(launch, suspended=suspends)
        patch = {"metadata": {"annotations": {marks.SUSPEND: str(suspends).lower()}}}
    changed = launch != record.latest
    return Move(name, replace(record, latest=launch), patch=patch) if changed else None


def _seen(launch: Launch, job: Job, now: float) -> Launch:
    history, phase, outcome = launch.history, job.volcano_phase, job.placement.outcome
    if phase != history[-1][0]:
        history = (*history, (phase, outcome.at if outcome else now))[-_HISTORY:]
    return replace(
        launch,
        history=history,
        clusters=job.clusters,
        restarts=job.placement.gang.restarts,
        passed=tuple(probe for probe in launch.probes if not job.why_not_passed(probe)),
    )


def _cut_short(record: StepRecord, message: str, now: float) -> StepRecord:
    assert record.latest
    history = (*record.latest.history, ("Terminated", now))
    launch = replace(record.latest, history=history, ended=now, passed=())
    return replace(record, state=State.FAILED, latest=launch, message=message)


def _after(record: StepRecord, step: Step | None, outcome: Outcome) -> StepRecord:
    """Each round has its own retries."""
    succeeded = outcome.type == "Completed"
    record = replace(record, message="" if succeeded else outcome.message)
    if step and not succeeded and record.round_retries < step.retries:
        counts = record.retries + 1, record.round_retries + 1
        return replace(record, state=State.WAITING, retries=counts[0], round_retries=counts[1])
    record = replace(record, rounds=record.rounds + 1, round_retries=0)
    if step and record.rounds < step.repeat.count and succeeded != step.repeat.until_success:
        return replace(record, state=State.WAITING)
    return replace(record, state=State.SUCCEEDED if succeeded else State.FAILED)


def _skipped_with(progress: Progress, moves: list[Move]) -> Iterator[Move]:
    """Skip all steps that depend on a skipped one now, rather than one in each round."""
    flow, moved = progress.flow, {move.step for move in moves}
    skipped = deque(m.step for m in moves if m.record and m.record.state is State.SKIPPED)
    while skipped:
        target = skipped.popleft()
        for name in flow.dependents[target]:
            record = progress.of(name)
            untouched = record.state is State.WAITING and not record.launch and name not in moved
            if untouched and flow.steps[name].when == "Succeeded":
                moved.add(name)
                skipped.append(name)
                message = skipped_after(target, State.SKIPPED).message
                yield Move(name, replace(record, state=State.SKIPPED, message=message))


def _outcome(progress: Progress, now: float) -> Outcome:
    flow = progress.flow
    by_state: dict[State, list[str]] = {state: [] for state in State}
    for name in flow.steps:
        by_state[progress.of(name).state].append(name)
    handlers = [s for s in flow.steps.values() if s.when == "Failed" and progress.of(s.name).launch]
    handled = {target for step in handlers for target in step.targets}
    failed, skipped = by_state[State.FAILED], by_state[State.SKIPPED]
    rest = f"; {listed(skipped)} skipped" if skipped else ""
    if unhandled := [name for name in failed if name not in handled]:
        why = progress.of(unhandled[0]).message
        return Outcome("Failed", "StepFailed", f"{listed(unhandled)} failed ({why}){rest}", now)
    if missed := next((name for name in skipped if progress.of(name).missed), None):
        return Outcome("Failed", "ProbeNotPassed", progress.of(missed).message + rest, now)
    text = f"{counted(len(by_state[State.SUCCEEDED]), 'step')} completed"
    if failed:
        text += f"; the failure of {listed(failed)} was handled"
    return Outcome("Completed", "FailureHandled" if failed else "AllStepsEnded", text + rest, now)
