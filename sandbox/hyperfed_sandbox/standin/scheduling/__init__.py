"""Binds pods to nodes, for kube-scheduler and for Volcano's scheduler."""
