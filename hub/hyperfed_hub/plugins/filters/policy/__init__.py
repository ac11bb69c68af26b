"""Holds the filters that follow from a child's propagation policy."""
