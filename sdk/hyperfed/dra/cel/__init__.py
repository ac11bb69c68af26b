"""Compiles and evaluates the CEL expressions by which claims and classes select devices."""
