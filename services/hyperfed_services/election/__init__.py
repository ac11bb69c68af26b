"""Elects the controller and the aggregator, and reaches them from any hub process."""
