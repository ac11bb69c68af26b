"""Process-level helpers that know nothing of jobs: time, memory, certificates and subprocesses."""
