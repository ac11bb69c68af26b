"""Provides a small asynchronous Kubernetes client for plain JSON. Agent and bridge share it."""

from hyperfed.kube.client import KubeClient, KubeError
from hyperfed.kube.informer import Informer

__all__ = ["Informer", "KubeClient", "KubeError"]
