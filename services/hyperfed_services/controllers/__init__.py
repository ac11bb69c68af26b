"""Holds the loops that only a leader runs: the controller, the aggregator and the flow driver."""
