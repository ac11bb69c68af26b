"""Turns the hub's answers into text for a terminal."""
