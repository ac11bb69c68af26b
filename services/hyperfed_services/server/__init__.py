"""Starts a hub process, and holds what all of its services share. Start at `main.py`."""
