"""The reconcile loop."""

import asyncio

import pytest
from prometheus_client import REGISTRY

from nodemesh.api.base import Key
from nodemesh.controllers.runtime import loop as module
from nodemesh.controllers.runtime.loop import ReconcileLoop
from nodemesh.kube.client import ConflictError, NotFoundError

A, B = Key("team", "a"), Key("team", "b")


def errors(name):
    return REGISTRY.get_sample_value("nodemesh_reconcile_errors_total", {"queue": name}) or 0


def run(scenario):
    asyncio.run(asyncio.wait_for(scenario(), 30))


@pytest.mark.parametrize("error", [ConflictError(409, "modified"), NotFoundError(404, "gone")])
@pytest.mark.parametrize(("failures", "counted"), [(2, 0), (7, 3)])
def test_a_conflict_is_logged_and_counted_only_if_it_keeps_coming_back(
    error, failures, counted, caplog, monkeypatch, request
):
    monkeypatch.setattr(module, "_FIRST_RETRY", 0)

    async def scenario():
        remaining, done = [error] * failures, asyncio.Event()

        async def reconcile(_):
            if remaining:
                raise remaining.pop()
            done.set()

        ReconcileLoop(request.node.name, reconcile).wake(A)
        await done.wait()

    run(scenario)
    assert errors(request.node.name) == caplog.text.count(f"team/a: {error}") == counted


def test_a_failing_round_or_task_and_a_hung_one_hold_up_no_other_key(caplog):
    async def scenario():
        done = asyncio.Event()

        async def crash():
            raise KeyError("a bug")

        async def reconcile(key):
            if key == A:
                loop.spawn(crash())
                await crash()
            elif key == B:
                await asyncio.Event().wait()
            done.set()

        loop = ReconcileLoop("crashing", reconcile)
        loop.wake(A)
        loop.wake(B)
        while errors("crashing") < 2:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        loop.wake(Key("team", "c"))
        await done.wait()
        loop.close()

    run(scenario)
    assert "a task failed" in caplog.text
    assert "team/a: reconciliation failed" in caplog.text


def test_wakeups_during_a_round_are_merged_into_one_more():
    rounds = []

    async def scenario():
        async def reconcile(key):
            rounds.append(key)
            for _ in range(5 if len(rounds) == 1 else 0):
                loop.wake(key)

        loop = ReconcileLoop("merging", reconcile)
        loop.wake(A)
        await asyncio.wait(loop._tasks)

    run(scenario)
    assert rounds == [A, A]
