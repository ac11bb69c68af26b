"""Holds the filters that follow from what happened to a workload's earlier attempts."""
