"""Reads the objects of dynamic resource allocation (DRA), for the agent and the hub alike."""
