"""Copies objects from a control cluster to the hub, and writes statuses and Events back."""
