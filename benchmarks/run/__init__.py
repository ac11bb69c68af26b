"""Measures running code: `hyperfed run`, its bundles, and arrays."""
