"""Serves the agents' streams: sends them assignments, and passes their reports to the leaders."""
