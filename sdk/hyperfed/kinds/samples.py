"""Builds a sample pod for each task of a child, which a member can try with a dry run."""

from collections.abc import Iterator
from typing import NamedTuple

from hyperfed.jsontypes import Json
from hyperfed.kinds.child import ChildJob
from hyperfed.kinds.parts import pod_template

NAME = "hyperfed-dry-run"
_CONTAINERS = ("initContainers", "containers")
# They differ between the jobs of a sweep, and may hold what a cluster that is only asked
# shouldn't see.
_LEFT_OUT = ("command", "args", "env", "envFrom", "workingDir")


class Sample(NamedTuple):
    task: str
    shape: str
    """The namespace, a slash, and a digest of `admission_key`."""
    pod: Json


def namespace_of(shape: str) -> str:
    return shape.partition("/")[0]


def sample_pods(job: ChildJob, namespace: str) -> Iterator[tuple[str, Json]]:
    for task, metadata, spec in job.pod_templates():
        own = pod_template(metadata, spec)["metadata"] | {"name": NAME, "namespace": namespace}
        volumes = {volume.get("name") for volume in _objects(spec.get("volumes"))}
        lists = {
            field: [_container(item, volumes) for item in _objects(spec[field])]
            for field in _CONTAINERS
            if field in spec
        }
        yield task, {"apiVersion": "v1", "kind": "Pod", "metadata": own, "spec": spec | lists}


def admission_key(pod: Json) -> object:
    """Return what admission depends on. Only a volume's type matters, not the object it names."""
    volumes = [
        volume if "hostPath" in volume else sorted(volume)
        for volume in _objects(pod["spec"].get("volumes"))
    ]
    return pod["metadata"], pod["spec"] | {"volumes": volumes}


def _objects(items: object) -> list[Json]:
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def _container(container: Json, volumes: set[str | None]) -> Json:
    kept = {field: value for field, value in container.items() if field not in _LEFT_OUT}
    for field in kept.keys() & {"volumeMounts", "volumeDevices"}:
        # An operator may add the volume, and without it the pod would be invalid.
        kept[field] = [use for use in _objects(kept[field]) if use.get("name") in volumes]
    return kept
