"""Supports KubeRay's RayCluster and RayJob."""
