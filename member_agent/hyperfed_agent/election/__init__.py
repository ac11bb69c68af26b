"""Elects one leader among a cluster's agents, and passes state from one leader to the next."""
