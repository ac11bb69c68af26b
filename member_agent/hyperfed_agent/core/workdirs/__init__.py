"""Decides which bundles to download and keep, and which pods to send them to."""
