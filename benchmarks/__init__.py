"""Measures the real programs, each against its target. See docs/design/performance.md."""
