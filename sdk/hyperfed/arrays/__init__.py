"""Reads arrays: jobs with the annotation `hyperfed.io/array`, which run once for each index."""
