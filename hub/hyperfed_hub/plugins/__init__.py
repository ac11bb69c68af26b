"""Filters rule clusters out, and scorers order the rest. Start at `interface.py`."""
