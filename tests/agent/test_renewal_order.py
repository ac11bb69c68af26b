"""Tests credentials that replicas of the hub offer out of order."""

import asyncio
from dataclasses import replace

from hyperfed_agent.connection.identity import Identity
from hyperfed_agent.connection.renewal import Renewal


async def test_an_offer_that_a_saved_credential_ends_is_not_taken():
    """The stream breaks during a save, and the clock of the next replica is behind."""
    first, ahead, behind, later = (f"hfa2.west.7.{at}.ab" for at in (1000, 9000, 5000, 9500))
    me, saved = Identity("west", first, "", "member", "join"), []

    async def save(identity):
        saved.append(identity.credential)
        if identity.credential == ahead:
            renewal.offer(behind)

    renewal = Renewal(me, save, None)
    running = asyncio.create_task(renewal.run())
    for offer in (ahead, later):
        renewal.saved.clear()
        renewal.offer(offer)
        await renewal.saved.wait()
        assert renewal.me == replace(me, credential=offer)
    running.cancel()
    assert saved == [ahead, later]
