"""Parses YAML and JSON files into plain values that remember their line numbers."""
