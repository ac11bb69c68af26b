"""Reads what admins apply: clusters, queues, priorities, and propagation and override policies."""
