"""Volcano's JobFlow and JobTemplate."""
