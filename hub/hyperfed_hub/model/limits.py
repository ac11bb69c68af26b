"""Defines the number that stands for a maximum that nobody has set."""

UNLIMITED = 1 << 30
