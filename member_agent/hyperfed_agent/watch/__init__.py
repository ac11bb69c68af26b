"""Watches the member's objects, and passes their changes to the core."""
