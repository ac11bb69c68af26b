"""Holds process-level helpers that know nothing of jobs: time, memory, certificates, programs."""
