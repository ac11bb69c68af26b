"""Keeps the store small and safe: compaction, retention and backups."""
