"""Keeps what the controller knows about the fleet in memory, and up to date."""
