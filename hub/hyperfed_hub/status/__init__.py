"""Builds the statuses that clients read."""
