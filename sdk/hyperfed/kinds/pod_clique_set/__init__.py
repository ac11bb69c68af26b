"""Supports Grove's PodCliqueSet."""
