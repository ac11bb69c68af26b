"""Kubernetes' own Job."""
