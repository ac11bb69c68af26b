"""Answers to the hub's questions. Each kind of question has a module with its handler."""

from hyperfed_agent.queries.dispatcher import Dispatcher, Handler

__all__ = ["Dispatcher", "Handler"]
