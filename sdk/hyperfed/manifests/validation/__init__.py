"""Provides the checks and field types that all kinds share."""
