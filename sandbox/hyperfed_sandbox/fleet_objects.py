"""Builds the Kubernetes objects for a cluster in a fleet file: nodes, devices and tenants' pods."""

from collections.abc import Iterator, Mapping

from hyperfed.fleet import FleetCluster, FleetNode
from hyperfed.fleet.device_objects import TENANTS, device_objects
from hyperfed.jsontypes import Json
from hyperfed.quantity import UNIT, format_quantity
from hyperfed.sharing.cards import is_card
from hyperfed_sandbox.hypernodes import hypernodes
from hyperfed_sandbox.standin.node.kubelet import RUN_SECONDS


def cluster_objects(cluster: FleetCluster, kubelet_port: int = 0) -> list[Json]:
    nodes = list(cluster.expand())
    pods = [pod for node in nodes for pod in _tenant_pods(node)]
    home: list[Json] = [
        {"kind": "Namespace", "metadata": {"name": TENANTS}},
        {"kind": "ServiceAccount", "metadata": {"name": "default", "namespace": TENANTS}},
    ]
    devices = list(device_objects(cluster))
    tenants = pods or any(obj["kind"] == "ResourceClaim" for obj in devices)
    node_objects = (node_object(node, kubelet_port) for node in nodes)
    return [*node_objects, *(home if tenants else ()), *pods, *devices, *hypernodes(cluster)]


def node_object(node: FleetNode, kubelet_port: int = 0) -> Json:
    kubelet = {
        "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": kubelet_port}},
    }
    resources = _quantities(node.allocatable)
    return {
        "kind": "Node",
        "metadata": {"name": node.name, "labels": node.labels, "annotations": node.annotations},
        "spec": {
            "unschedulable": node.unschedulable,
            "taints": [taint._asdict() for taint in node.taints],
        },
        "status": {
            "capacity": resources,
            "allocatable": resources,
            "conditions": [{"type": "Ready", "status": "True", "reason": "KubeletReady"}],
            **(kubelet if kubelet_port else {}),
        },
    }


def _tenant_pods(node: FleetNode) -> Iterator[Json]:
    """The first pod requests all of the node's used resources. The others only fill pod slots."""
    held = _quantities({name: n for name, n in node.used.items() if name != "pods" and n})
    for index in range(max(node.used.get("pods", 0) // UNIT, bool(held))):
        resources = {} if index else {"limits": held}
        yield {
            "kind": "Pod",
            "metadata": {
                "name": f"{node.name}-{index}",
                "namespace": TENANTS,
                "annotations": {RUN_SECONDS: "inf"} | ({} if index else node.tenant_annotations),
            },
            "spec": {
                "nodeName": node.name,
                "tolerations": [{"operator": "Exists"}],
                "containers": [{"name": "main", "image": "tenant", "resources": resources}],
            },
        }


def _quantities(amounts: Mapping[str, int]) -> dict[str, str]:
    return {
        name: format_quantity(amount, name) for name, amount in amounts.items() if not is_card(name)
    }
