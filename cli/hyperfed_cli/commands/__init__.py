"""Holds the commands, one group of them in each module."""
