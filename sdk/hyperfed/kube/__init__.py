"""A small Kubernetes client that deals in plain JSON."""

from hyperfed.kube.client import KubeClient, KubeError
from hyperfed.kube.informer import Informer

__all__ = ["Informer", "KubeClient", "KubeError"]
