"""Streams pods' logs to clients, live from the agents or from stored failures."""
