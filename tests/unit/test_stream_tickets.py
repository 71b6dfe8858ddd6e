"""A stream's ticket that is never used."""

import asyncio

import pytest
from aiohttp.test_utils import make_mocked_request

from nodemesh.api.base import Key
from nodemesh.errors import NodemeshError
from nodemesh.gateway import streams
from nodemesh.protocol.streams import Directions, hash_secret


def test_a_ticket_expires_and_gives_its_place_back(monkeypatch):
    monkeypatch.setattr(streams, "TICKET_SECONDS", 0)
    monkeypatch.setattr(streams, "MAX_STREAMS", 1)

    def ticket(namespace):
        return streams.Ticket(Key(namespace, "a"), hash_secret("secret"), None, None)

    async def scenario():
        gateway = streams.Streams(Directions("", "", "", "", ""))
        gateway.issue("first", ticket("ours"))
        with pytest.raises(NodemeshError, match="its limit of 1 streams"):
            gateway.issue("second", ticket("theirs"))
        await asyncio.sleep(0.001)  # Timers fire in order, so the ticket's has fired by then.
        request = make_mocked_request("GET", "/", {"Authorization": "Bearer first:secret"})
        with pytest.raises(NodemeshError, match="has expired"):
            await gateway.serve_user(request)
        assert gateway.issue("second", ticket("theirs")).ticket == "second"

    asyncio.run(scenario())
