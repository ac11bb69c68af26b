"""Provides the hub's clients: `AsyncClient`, and `Client` for code without asyncio."""

from hyperfed.client.asynchronous import AsyncClient
from hyperfed.client.blocking import Client

__all__ = ["AsyncClient", "Client"]
