"""Runs the scheduler without storing anything, for `plan` and `replay`."""
