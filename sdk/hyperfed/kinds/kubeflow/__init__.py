"""Supports Kubeflow's TFJob, PyTorchJob and MPIJob."""
