"""Decides which tasks of an array have a job, and what the array's status is."""
