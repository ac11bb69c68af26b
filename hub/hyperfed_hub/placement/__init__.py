"""Chooses clusters and nodes for the children of one workload."""
