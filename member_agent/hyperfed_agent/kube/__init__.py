"""A small Kubernetes client that deals in plain JSON."""

from hyperfed_agent.kube.client import KubeClient, KubeError
from hyperfed_agent.kube.informer import Informer

__all__ = ["Informer", "KubeClient", "KubeError"]
