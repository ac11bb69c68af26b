"""Orders pending workloads, and decides which are worth trying again."""
