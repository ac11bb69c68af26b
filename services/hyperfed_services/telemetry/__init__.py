"""Measures and traces the hub. None of it runs unless metrics or traces are exported."""
