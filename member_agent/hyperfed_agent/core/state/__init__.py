"""Holds what the agent knows about each attempt: its order, journal record, job, pods and lease."""
