"""KubeRay's RayCluster and RayJob."""
