"""Elects one of a cluster's agents, and runs its term as the leader."""
