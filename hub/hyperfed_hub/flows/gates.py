"""Decides whether a waiting step may start, can never start, or must wait, and for what."""

from dataclasses import dataclass
from enum import Enum, auto

from hyperfed.errors import InvalidError
from hyperfed.flows import Probe, Step, render_step
from hyperfed.jsontypes import Json
from hyperfed_hub.flows.context import FlowContext
from hyperfed_hub.flows.progress import Progress
from hyperfed_hub.flows.records import State, StepRecord
from hyperfed_hub.model.text import listed


class Cause(Enum):
    """What must change for a wait to end."""

    STEPS = auto()
    FLOW = auto()
    OBJECTS = auto()
    CLUSTERS = auto()


@dataclass(frozen=True, slots=True)
class Wait:
    cause: Cause
    message: str = ""
    """Empty if it waits for its targets: to name them, one must visit them all."""


@dataclass(frozen=True, slots=True)
class Skip:
    message: str
    missed: bool = False


@dataclass(frozen=True, slots=True)
class Start:
    workload: Json


@dataclass(frozen=True, slots=True)
class Vacate:
    """The step's last workload has the name that the next one needs."""

    uid: str


def gate(progress: Progress, step: Step, world: FlowContext) -> Wait | Skip | Start | Vacate:
    flow, record = progress.flow, progress.of(step.name)
    # A retry doesn't ask again: a probe that let the step start may fail by now.
    if not record.launch and (verdict := _dependencies(progress, step)):
        return verdict
    clusters = _clusters(progress, step)
    if not isinstance(clusters, tuple):
        return clusters
    if progress.record.held:
        return Wait(Cause.FLOW, "the flow was restored from a backup; resume it to go on")
    if flow.suspend:
        return Wait(Cause.FLOW, "the flow is suspended")
    if not (template := world.template(flow.namespace, step.template)):
        return Wait(Cause.OBJECTS, lacking(step))
    if (earlier := record.latest) and world.job(earlier.uid):
        return Vacate(earlier.uid)
    if earlier and (left := world.lingering(earlier.uid)):
        return Wait(Cause.CLUSTERS, f"waits for its last job to leave {listed(left)}")
    try:
        workload = render_step(flow, step, template, clusters=clusters)
    except InvalidError as error:
        return Wait(Cause.OBJECTS, unsound(step, error))
    if objection := world.objection(workload):
        return Wait(Cause.OBJECTS, objection)
    return Start(workload)


def lacking(step: Step) -> str:
    return f"waits for JobTemplate {step.template} to be applied"


def unsound(step: Step, error: InvalidError) -> str:
    return f"JobTemplate {step.template} makes no valid job: {listed(map(str, error.problems))}"


def awaited(progress: Progress, step: Step, world: FlowContext) -> str:
    """The message that `gate` leaves out."""
    names = []
    for target in step.targets:
        record = progress.of(target)
        if probes := _probes(step, record):
            job = world.job(record.launch.uid) if record.launch else None
            for probe in _unpassed(probes, record):
                why = job.why_not_passed(probe) if job else ""
                names.append(f"{probe} in {target}" + (f": {why}" if why else ""))
        elif step.probes and record.state is State.STARTED:
            names.append(f"{target} to complete, since none of the probes applies to its job")
        elif not record.state.ended:
            names.append(target)
    branch = ", and runs only after a failure" if step.when == "Failed" else ""
    return f"waits for {listed(names)}{branch}" if names else ""


def _dependencies(progress: Progress, step: Step) -> Wait | Skip | None:
    counts = progress.targets[step.name]
    unfinished = counts[State.WAITING] + counts[State.STARTED]
    if step.when != "Succeeded":
        if unfinished:
            return Wait(Cause.STEPS)
        needless = step.when == "Failed" and not counts[State.FAILED]
        return Skip(f"none of its targets failed: {listed(step.targets)}") if needless else None
    if step.probes or counts[State.FAILED] or counts[State.SKIPPED]:
        return _each_target(progress, step)
    return Wait(Cause.STEPS) if unfinished else None


def _each_target(progress: Progress, step: Step) -> Wait | Skip | None:
    verdict = None
    for target in step.targets:
        record = progress.of(target)
        probes = _probes(step, record)
        unpassed = _unpassed(probes, record)
        if not unpassed and (probes or record.state is State.SUCCEEDED):
            continue
        if record.state is State.SUCCEEDED:
            text = f"{target} completed without passing the probe for"
            # A probe for a failure is a branch, and not taking it is no fault.
            if branch := next((probe for probe in unpassed if probe.phase == "Failed"), None):
                return Skip(f"{text} {branch}")
            if record.run == progress.record.run:
                return Skip(f"{text} {unpassed[0]}", missed=True)
            continue  # It won't run again, and whoever retries the flow wants this step to.
        if record.state.ended:
            return skipped_after(target, record.state)
        verdict = Wait(Cause.STEPS)
    return verdict


def skipped_after(target: str, state: State) -> Skip:
    return Skip(f"{target} failed" if state is State.FAILED else f"{target} was skipped")


def _probes(step: Step, target: StepRecord) -> list[Probe]:
    launch = target.launch if target.state is not State.WAITING else None
    return [probe for probe in step.probes if launch and probe in launch.probes]


def _unpassed(probes: list[Probe], target: StepRecord) -> list[Probe]:
    return [probe for probe in probes if target.launch and probe not in target.launch.passed]


def _clusters(progress: Progress, step: Step) -> tuple[str, ...] | Wait | Skip:
    if not (name := step.same_cluster_as):
        return ()
    other = progress.of(name)
    if other.launch and other.launch.clusters:
        return other.launch.clusters
    if other.state.ended:
        return Skip(f"it is to run in the same cluster as {name}, which ran in none")
    return Wait(Cause.STEPS, f"waits for {name} to be placed, to run in the same cluster")
