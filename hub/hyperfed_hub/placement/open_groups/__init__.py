"""Lays out open groups: those whose number of children, and their sizes, the planner chooses."""
