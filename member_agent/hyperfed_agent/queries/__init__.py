"""Answers the hub's on-demand queries, such as for logs. Each kind of query has a module."""

from hyperfed_agent.queries.dispatcher import Dispatcher, Handler

__all__ = ["Dispatcher", "Handler"]
