"""Supports the JobSet."""
