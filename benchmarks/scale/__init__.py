"""Measures one hub under a large fleet."""
