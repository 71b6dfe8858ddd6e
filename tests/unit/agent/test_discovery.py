"""Joining peers' gossip."""

import asyncio
import contextlib
import random
from types import SimpleNamespace

from nodemesh.agent.core.subsystem import AgentContext
from nodemesh.agent.features.discovery import step
from nodemesh.agent.linux import daemons
from tests.support.rulesets import random_assignment


def test_a_join_that_a_leave_cut_short_is_tried_again_in_the_next_mesh(tmp_path, monkeypatch):
    wanted, joins = random_assignment(random.Random(0)), asyncio.Queue()

    async def join(address):
        joins.put_nowait(address)
        await asyncio.Event().wait()  # The peer does not answer.

    async def nothing(*_):
        return {}

    monkeypatch.setattr(daemons, "_DAEMONS", tmp_path)
    monkeypatch.setattr(step.Discovery, "_sync_with_serf", nothing)
    monkeypatch.setattr(step.Discovery, "_follow_gossip", nothing)
    client = SimpleNamespace(join=join)
    monkeypatch.setattr(step, "_connect", lambda _: contextlib.nullcontext(client))

    async def join_and_leave_twice():
        async with asyncio.timeout(10), asyncio.TaskGroup() as tasks:
            context = AgentContext(tmp_path, frozenset(), tasks, None)
            discovery = step.Discovery(context)
            context.reachable_peers.update({"n1"})
            for _ in range(2):
                await discovery.attend(wanted)
                assert await joins.get() == wanted.peers["n1"].address
                await discovery.remove()

    asyncio.run(join_and_leave_twice())
