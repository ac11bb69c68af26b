"""Supports the kinds that users add with a Karta definition."""
