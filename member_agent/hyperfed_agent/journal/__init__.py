"""Stores what the agent has done for each attempt, so that no attempt runs twice."""
