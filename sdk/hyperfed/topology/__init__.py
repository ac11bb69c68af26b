"""Describes the network inside a cluster, and what a job asks of it."""
