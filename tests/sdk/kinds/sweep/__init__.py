"""Adds a made-up kind of workload, to show what the folder of a new kind needs."""
