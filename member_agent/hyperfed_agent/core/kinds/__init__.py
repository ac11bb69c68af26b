"""Reads workloads of each kind from the member's objects."""
