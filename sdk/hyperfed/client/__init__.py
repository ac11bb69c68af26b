"""The hub's clients: `AsyncClient`, and `Client` with the same methods for code without asyncio."""

from hyperfed.client.asynchronous import AsyncClient
from hyperfed.client.blocking import Client

__all__ = ["AsyncClient", "Client"]
