"""Holds the agents' streams: sends them their orders and passes their reports on."""
