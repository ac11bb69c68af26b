"""Builds the DRA objects of the scale benchmark, with the fields that NVIDIA's driver publishes."""

import hashlib
import uuid

from hyperfed.fleet import nvidia
from hyperfed.jsontypes import Json
from hyperfed_agent.core.model import Ref

_API = "resource.k8s.io/v1"
CLAIM, TEMPLATE = Ref(_API, "ResourceClaim"), Ref(_API, "ResourceClaimTemplate")
TEMPLATE_NAME = "large-gpus"
_GPUS = 8
_IS_GPU = (
    f"device.driver == '{nvidia.DRIVER}' && device.attributes['{nvidia.DRIVER}'].type == 'gpu'"
)
_IS_LARGE = f"device.capacity['{nvidia.DRIVER}'].memory.isGreaterThan(quantity('70Gi'))"
_REQUEST = {
    "deviceClassName": nvidia.DRIVER,
    "count": _GPUS,
    "selectors": [{"cel": {"expression": _IS_LARGE}}],
}
_CLAIM_SPEC = {"devices": {"requests": [{"name": "gpus", "exactly": _REQUEST}]}}
DEVICE_CLASS = {
    "metadata": {"name": nvidia.DRIVER},
    "spec": {"selectors": [{"cel": {"expression": _IS_GPU}}]},
}


def resource_slice(node: str, product: str) -> Json:
    """Each GPU has its own UUID and bus ID, and two share each PCIe root."""
    attributes, capacity = nvidia.defaults(nvidia.DRIVER, "gpu", {"productName": product})
    common = {k: v if isinstance(v, dict) else {"string": v} for k, v in attributes.items()}
    amounts = {name: {"value": amount} for name, amount in capacity.items()}
    seed = hashlib.blake2b(node.encode(), digest_size=15).digest()
    domain, stem = seed[:4].hex(), str(uuid.UUID(bytes=seed + b"\0"))[:-1]
    devices = []
    for index in range(_GPUS):
        own = {
            "uuid": {"string": f"GPU-{stem}{index}"},
            "index": {"int": index},
            "minor": {"int": index},
            "pcieBusID": {"string": f"{domain}:{index}1:00.0"},
            "resource.kubernetes.io/pcieRoot": {"string": f"pci{domain}:{index // 2 * 2}0"},
        }
        devices.append({"name": f"gpu-{index}", "attributes": own | common, "capacity": amounts})
    pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": nvidia.DRIVER, "nodeName": node, "pool": pool, "devices": devices}
    return {"metadata": {"name": f"{node}-{nvidia.DRIVER}"}, "spec": spec}


def claim_template(namespace: str) -> Json:
    metadata = {"namespace": namespace, "name": TEMPLATE_NAME}
    spec = {"spec": _CLAIM_SPEC}
    return {"apiVersion": _API, "kind": TEMPLATE.kind, "metadata": metadata, "spec": spec}


def allocated_claim(namespace: str, pod: str, uid: str, node: str) -> Json:
    """The claim that Kubernetes makes from the template for a pod, once that is bound."""
    owner = {"apiVersion": "v1", "kind": "Pod", "name": pod, "uid": uid}
    results = [
        {"request": "gpus", "driver": nvidia.DRIVER, "pool": node, "device": f"gpu-{index}"}
        for index in range(_GPUS)
    ]
    return {
        "metadata": {"namespace": namespace, "name": f"{pod}-gpus", "ownerReferences": [owner]},
        "spec": _CLAIM_SPEC,
        "status": {
            "allocation": {"devices": {"results": results}},
            "reservedFor": [{"resource": "pods", "name": pod, "uid": uid}],
        },
    }
