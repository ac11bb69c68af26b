"""Serves exec and port-forward, which reach a job's pod through its cluster's agent."""
