"""Stands in for Kubeflow Trainer v2.3, and for as much of JobSet as that needs."""
