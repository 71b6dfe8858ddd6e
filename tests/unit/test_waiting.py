"""Waiting for an event with a time limit."""

import asyncio

from nodemesh.waiting import wait_for_event


def test_a_wait_says_whether_the_event_came_in_time():
    async def scenario():
        event = asyncio.Event()
        assert not await wait_for_event(event, 0.001)
        asyncio.get_running_loop().call_soon(event.set)
        assert await wait_for_event(event, None)
        assert await wait_for_event(event, 0)

    asyncio.run(scenario())
