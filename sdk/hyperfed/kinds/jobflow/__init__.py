"""Supports Volcano's JobFlow and JobTemplate. They aren't workloads, so they have no adapter."""
