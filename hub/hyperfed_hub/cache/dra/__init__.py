"""Fits the claims of dynamic resource allocation (DRA) on the devices of nodes."""
