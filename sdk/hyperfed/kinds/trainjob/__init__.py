"""Supports the TrainJob of Kubeflow Trainer v2, and the runtimes that hold its pod templates."""
