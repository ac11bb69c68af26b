"""Provides a small asynchronous Kubernetes client for plain JSON. Agent and bridge share it."""

from hyperfed.kube.client import KubeClient, KubeError
from hyperfed.kube.informer import Informer
from hyperfed.kube.pod_streams import PodConnection, PodExec, pod_exec, pod_port_forward

__all__ = [
    "Informer",
    "KubeClient",
    "KubeError",
    "PodConnection",
    "PodExec",
    "pod_exec",
    "pod_port_forward",
]
