"""Supports Kubernetes' own Job."""
