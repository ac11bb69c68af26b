"""Volcano's Job."""
