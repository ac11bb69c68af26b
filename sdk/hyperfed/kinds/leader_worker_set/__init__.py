"""Supports the LeaderWorkerSet."""
