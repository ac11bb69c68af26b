"""Runs the scheduling cycle, with its reservations and preemption. Start at `scheduler.py`."""
