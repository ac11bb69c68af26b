"""Holds the entry points: `main.py` runs a hub, and `restore.py` restores a backup."""
