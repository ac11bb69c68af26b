"""Keeps the store small and safe, with compaction, retention, encryption and backups."""
