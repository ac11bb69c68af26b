"""Authenticates the hub's callers, checks their roles, and writes the audit log."""
