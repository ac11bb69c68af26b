"""Keeps the ends of containers' logs after their pods are gone, as files in the bundle store."""
