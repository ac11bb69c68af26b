"""Models and validates the kinds that are not workloads."""
