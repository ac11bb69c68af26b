"""The JobSet."""
