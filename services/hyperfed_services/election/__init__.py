"""Elects a leader for each role, and lets any hub process call the leaders."""
