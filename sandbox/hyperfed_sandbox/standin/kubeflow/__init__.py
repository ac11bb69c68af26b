"""Stands in for Kubeflow's training operator."""
