"""Repeated Events, as a real API server holds them."""

import asyncio
import contextlib

from nodemesh.api.node import Node
from nodemesh.kube import client, events
from nodemesh.kube.events import Events
from tests.support.waiting import eventually


@contextlib.asynccontextmanager
async def recorder(team):
    async with client.connect(team.kube.kubeconfig) as api:
        task = asyncio.create_task((made := Events(api)).run())
        yield made
        task.cancel()


def node(team, name):
    return Node(metadata={"namespace": team.namespace, "name": name, "uid": name})


def counts(team, name):
    found = (e for e in team.list("events") if e["involvedObject"]["name"] == name)
    return sorted((event["message"], event["count"]) for event in found)


async def until(check):
    await asyncio.to_thread(eventually, check)


def test_repeats_are_one_event_which_returns_after_it_has_expired(team):
    async def scenario():
        async with recorder(team) as record:
            for count in (1, 2, 3):
                message = f"revision {count}: no answer within {count}.5 s"
                record.warning(node(team, "a"), "ApplyFailed", message)
                await until(lambda m=message, c=count: counts(team, "a") == [(m, c)])
            team.kube.call("DELETE", "events", team.namespace)
            record.warning(node(team, "a"), "ApplyFailed", message)
            await until(lambda: counts(team, "a") == [(message, 4)])

            different = ["add 10.0.0.1", "add 10.0.0.2", "add node-1", "add node-2"]
            for message in different:
                record.normal(node(team, "b"), "QuorumChanged", message)
            await until(lambda: counts(team, "b") == [(message, 1) for message in different])

    asyncio.run(scenario())


def test_a_noisy_object_is_limited_and_crowds_no_other_out(team):
    async def scenario():
        async with recorder(team) as record:
            for batch in range(4):
                record.warning(node(team, "quiet"), "Left", "it left")
                for number in range(1000):
                    record.warning(node(team, "noisy"), "Drift", f"peer-{batch}-{number}")
                await until(lambda b=batch: counts(team, "quiet") == [("it left", b + 1)])
                await until(lambda b=batch: len(counts(team, "noisy")) >= min(16 * (b + 1), 25))
            assert len(counts(team, "noisy")) <= events.BURST + 5

    asyncio.run(scenario())


def test_what_is_remembered_is_bounded():
    record = Events(None)
    for number in range(events.MAX_OBJECTS + 50):
        record.normal(Node(metadata={"name": "a", "uid": str(number)}), "Left", "it left")
    assert len(record._histories) == events.MAX_OBJECTS
