"""How the kinds that go whole to one cluster differ, beyond the outline of their pods."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from hyperfed import registry
from hyperfed.jsontypes import Json
from hyperfed.kinds.defined import stored_outline
from hyperfed.kinds.parts import Part, Path, value_at


class Traits(NamedTuple):
    operator: str = "its operator"
    """What a cluster needs in order to serve it."""
    run_policy: Path | None = None
    """Where `suspend` is."""
    ttl: bool = False
    """Whether a `ttlSecondsAfterFinished` beside it deletes the object."""
    sizes: Callable[[Json], Iterable[Path]] = lambda _: ()
    """From its spec: the counts that can change while it runs."""
    deferred: Callable[[Json, Part], bool] = lambda _spec, _part: False
    winds_down: bool = False
    successors: Callable[[Json, Part], int] = lambda _spec, _part: 0
    """How many of a part's pods start only as others succeed."""
    floor: Callable[[Json, Part], int] = lambda _spec, part: part.minimum
    """With how few of a part's pods it is still of use."""
    grows: Callable[[Json, Part], bool] = lambda _spec, _part: False
    final: Callable[[Json], tuple[str, ...]] = lambda _: ("succeeded",)
    succeeded: str = ""
    """Its own condition for success, unless that is Completed."""
    serves: bool = False
    """It runs until it is deleted."""


def _launcher(_: Json, part: Part) -> bool:
    return part.name == "launcher"


def _elastic_workers(spec: Json) -> Iterable[Path]:
    # With a minimum of its own, the PodGroup stays as it is.
    if value_at(spec, ("elasticPolicy", "minReplicas")):
        yield "pytorchReplicaSpecs", "Worker", "replicas"


def _later_job(spec: Json, part: Part) -> bool:
    job = (part.spec_at or ())[1:3]
    in_order = value_at(spec, ("startupPolicy", "startupPolicyOrder")) == "InOrder"
    return bool(value_at(spec, (*job, "dependsOn"))) or (in_order and job != ("replicatedJobs", 0))


def _worker_groups(spec: Json) -> Iterable[Path]:
    for position in range(len(spec.get("workerGroupSpecs") or ())):
        for field in ("replicas", "minReplicas", "maxReplicas"):
            yield "workerGroupSpecs", position, field


def _submitter(_: Json, part: Part) -> bool:
    return part.name == "submitter"


def _after_leader(spec: Json, part: Part) -> bool:
    return spec.get("startupPolicy") == "LeaderReady" and part.name == "worker"


def _replicas(_: Json) -> Iterable[Path]:
    return [("replicas",)]


def _has_range(_: Json, part: Part) -> bool:
    return part.maximum is None or part.maximum > part.minimum


def _ray_workers(spec: Json, part: Part) -> bool:
    # Without bounds of its own, a group may have any size.
    autoscaled = (spec.get("rayClusterSpec") or spec).get("enableInTreeAutoscaling")
    return _has_range(spec, part) or (bool(autoscaled) and part.name not in ("head", "submitter"))


def _has_scale(_spec: Json, _part: Part) -> bool:
    """The kind has the subresource through which any HorizontalPodAutoscaler can resize it."""
    return True


def _no_state(_: Json) -> tuple[str, ...]:
    return ()


def _unless_it_restarts(spec: Json) -> tuple[str, ...]:
    """A JobSet that restarts runs all its Jobs again."""
    policy = spec.get("failurePolicy") or {}
    return () if policy.get("maxRestarts") or policy.get("rules") else ("succeeded",)


def _later_completions(job: Json, part: Part, copies: int = 1) -> int:
    completions: int = job.get("completions") or 0
    return max(completions * copies - part.pods, 0) if part.pods else 0


def _later_completions_in_set(spec: Json, part: Part) -> int:
    item = value_at(spec, (part.spec_at or ())[1:3])
    job = value_at(item, ("template", "spec")) or {}
    return _later_completions(job, part, item.get("replicas", 1))


def _one_group(spec: Json, part: Part) -> int:
    groups: int = spec.get("replicas") or 1
    return part.pods // groups


def _grove_minimum(spec: Json, part: Part) -> int:
    """That of one replica of the set, below which Grove itself gives a replica up."""
    clique = value_at(spec, (part.spec_at or ())[1:-1])
    groups = value_at(spec, ("template", "podCliqueScalingGroups")) or ()
    copies = next((g.get("minAvailable") for g in groups if part.name in g["cliqueNames"]), None)
    return min(
        (clique.get("minAvailable") or clique.get("replicas") or 1) * (copies or 1), part.minimum
    )


_KUBEFLOW = Traits("Kubeflow's operator", ("spec", "runPolicy"), ttl=True, succeeded="Succeeded")
_TRAITS = {
    registry.VCJOB: Traits("Volcano"),
    registry.TFJOB: _KUBEFLOW,
    registry.PYTORCHJOB: _KUBEFLOW._replace(sizes=_elastic_workers, grows=_has_range),
    registry.MPIJOB: _KUBEFLOW._replace(deferred=_launcher),
    registry.BATCH_JOB: Traits(
        "Kubernetes' batch API",
        ("spec",),
        ttl=True,
        sizes=lambda _: [("parallelism",)],
        winds_down=True,
        successors=_later_completions,
        succeeded="Complete",
    ),
    registry.JOBSET: Traits(
        "JobSet",
        ("spec",),
        ttl=True,
        deferred=_later_job,
        winds_down=True,
        successors=_later_completions_in_set,
        final=_unless_it_restarts,
    ),
    registry.RAYCLUSTER: Traits(
        "KubeRay", ("spec",), sizes=_worker_groups, grows=_ray_workers, final=_no_state, serves=True
    ),
    registry.RAYJOB: Traits(
        "KubeRay",
        ("spec",),
        deferred=_submitter,
        grows=_ray_workers,
        final=_no_state,
        succeeded="Complete",
    ),
    registry.LEADER_WORKER_SET: Traits(
        "LeaderWorkerSet",
        sizes=_replicas,
        deferred=_after_leader,
        floor=_one_group,
        grows=_has_scale,
        final=_no_state,
        serves=True,
    ),
    registry.POD_CLIQUE_SET: Traits(
        "Grove",
        sizes=_replicas,
        floor=_grove_minimum,
        grows=_has_scale,
        final=_no_state,
        serves=True,
    ),
}
# A definition doesn't say in which order pods come and go, so only those that exist are judged.
_DEFINED = Traits(deferred=lambda _spec, _part: True, winds_down=True, grows=_has_range)


def traits_of(kind: registry.Kind) -> Traits:
    return _TRAITS.get(kind, _DEFINED)


def serves(obj: Json) -> bool:
    """Whether it never completes. A user's kind doesn't if none of its known states says so."""
    kind = registry.kind_of(obj)
    if not kind.defined:
        return traits_of(kind).serves
    states = stored_outline.outline_of(obj)["status"].get("statusMappings")
    return bool(states) and not states.get("completed")
