"""Stands in for Kueue: its webhooks, its Workloads, and their admission and eviction."""
