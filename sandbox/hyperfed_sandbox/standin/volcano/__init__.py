"""Stands in for Volcano's webhooks, controllers and scheduler."""
