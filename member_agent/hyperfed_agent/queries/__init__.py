"""Answers to the hub's questions. Each kind of question has a module with its handler."""

from hyperfed_agent.queries.dispatcher import Desk, Handler

__all__ = ["Desk", "Handler"]
