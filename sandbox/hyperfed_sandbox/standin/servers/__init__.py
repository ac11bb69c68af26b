"""Serves the endpoints that the members' API servers call: admission webhooks and pod logs."""
