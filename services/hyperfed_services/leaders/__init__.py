"""Electing the controller and the aggregator, and reaching them from any hub process."""
