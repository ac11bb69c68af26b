"""Adds to a job's pods the volume and the init container by which they get its bundle."""

import copy
import posixpath

from hyperfed.bundles import delivery
from hyperfed.jsontypes import Json
from hyperfed.kinds.child import ChildJob

_INHERITED = ("image", "imagePullPolicy", "securityContext")
_ORDINARY_RESOURCES = ("cpu", "memory", "ephemeral-storage")
_MOUNT = {"name": delivery.NAME, "mountPath": delivery.MOUNT_PATH}


def receiving(manifest: Json, job: ChildJob, digest: str) -> Json:
    """Return a copy of the manifest, which `job` wraps, whose pods start in the bundle."""
    copies: dict[int, Json] = {}
    manifest = copy.deepcopy(manifest, copies)
    # Several pod sets may be made from one spec.
    for key, spec in {id(spec): spec for _, _, spec in job.pod_templates()}.items():
        if spec.get("containers"):
            copies[key].update(_receiving_pod(spec, digest))
    return manifest


def working_dir(container: Json) -> str:
    """A relative `workingDir` is within the copy, and an absolute one stays as it is."""
    own = container.get("workingDir") or ""
    return posixpath.normpath(posixpath.join(delivery.FOLDER, str(own)))


def _receiving_pod(spec: Json, digest: str) -> Json:
    first = _waiting_container(spec["containers"][0], digest)
    return {
        "initContainers": [first, *map(_starting_in_copy, spec.get("initContainers") or ())],
        "containers": list(map(_starting_in_copy, spec["containers"])),
        "volumes": [*(spec.get("volumes") or ()), {"name": delivery.NAME, "emptyDir": {}}],
    }


def _starting_in_copy(container: Json) -> Json:
    mounts = [_MOUNT, *(container.get("volumeMounts") or ())]
    return container | {"workingDir": working_dir(container), "volumeMounts": mounts}


def _waiting_container(main: Json, digest: str) -> Json:
    """It asks for what the main container does, less devices.

    A pod costs the larger of the two, so that changes neither its cost nor its QoS class. And a
    LimitRange or ResourceQuota that accepts the one accepts the other.
    """
    given = main.get("resources") or {}
    resources = {
        side: {name: amounts[name] for name in _ORDINARY_RESOURCES if name in amounts}
        for side in ("requests", "limits")
        if (amounts := given.get(side))
    }
    return {
        "name": delivery.NAME,
        **{field: main[field] for field in _INHERITED if field in main},
        "command": ["sh", "-c", delivery.WAIT],
        "env": [{"name": delivery.DIGEST_VARIABLE, "value": digest}],
        "workingDir": delivery.MOUNT_PATH,
        "volumeMounts": [_MOUNT],
        "resources": {side: amounts for side, amounts in resources.items() if amounts},
    }
