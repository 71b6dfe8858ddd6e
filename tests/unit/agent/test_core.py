"""The agent's core, on subsystems that exist only in memory."""

import asyncio
import itertools
import json
import subprocess
import sys

import pytest

from nodemesh.agent import process
from nodemesh.agent.features.wireguard.endpoints import Endpoints
from nodemesh.agent.features.wireguard.wg import Device
from nodemesh.agent.linux import kernel
from nodemesh.agent.linux.programs import HostError
from nodemesh.protocol.messages import Drift
from tests.support.steps import MemoryHost, MemoryStep, in_a_loop


async def started(folder):
    machine = MemoryHost(folder, MemoryStep("first", risky=True), MemoryStep("second", risky=True))
    await machine.start()
    return machine


@in_a_loop
async def test_an_older_revision_is_refused_unless_it_is_of_another_mesh(tmp_path):
    machine = await started(tmp_path)
    await machine.apply(5)
    assert "older than revision 5" in (await machine.apply(4)).error
    assert machine.ports == [5, 5]
    assert (await machine.apply(1, mesh_id="other")).error is None
    assert machine.ports == [1, 1]


@in_a_loop
async def test_a_delta_is_applied_only_to_its_base(tmp_path):
    machine = await started(tmp_path)
    await machine.apply(1)
    assert "builds on revision 2" in (await machine.apply(3, base=2)).error
    assert (await machine.apply(3, base=1)).error is None
    assert (await started(tmp_path)).ports == [3, 3]


@in_a_loop
async def test_a_step_that_failed_is_never_applied_unproved_by_a_boot_or_a_repair(tmp_path):
    machine = await started(tmp_path)
    await machine.apply(1)
    machine.steps[1].fails = {2}
    assert await machine.errors(2) == {"first": None, "second": "failed"}
    rebooted = await started(tmp_path)
    assert (rebooted.ports, rebooted.proofs) == ([2, 1], 0)
    assert rebooted.host.state.holds is None
    await rebooted.apply(2)
    assert (rebooted.ports, rebooted.proofs) == ([2, 2], 1)


@in_a_loop
async def test_a_step_that_fails_after_the_state_was_damaged_is_not_removed(tmp_path):
    machine = await started(tmp_path)
    await machine.apply(1)
    (machine.disk / "state.json").write_text("{")
    await machine.start()
    machine.steps[0].fails = {2}
    assert (await machine.errors(2))["first"] == "failed"
    assert machine.ports[0] == 1


def test_a_reading_is_reused_only_while_its_generation_stands():
    generations, reads = iter([1, 1, 2]), itertools.count()

    async def read():
        return next(reads)

    reading = kernel.CachedRead(read, lambda: next(generations))
    assert [asyncio.run(reading()) for _ in range(3)] == [0, 0, 1]


def test_a_state_from_a_later_release_stops_the_agent_and_is_kept(tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "disk/state.json").write_text('{"version": 2}')
    with pytest.raises(HostError, match="format version 2"):
        asyncio.run(started(tmp_path))
    assert json.loads((tmp_path / "disk/state.json").read_text()) == {"version": 2}


def test_an_endpoint_that_moves_with_no_packet_was_edited():
    endpoints = Endpoints()
    assert not endpoints.is_wrong("k", "home", "home", 100)
    assert not endpoints.is_wrong("k", "home", "roamed", 200)
    assert not endpoints.is_wrong("k", "home", "roamed", 200)
    assert endpoints.is_wrong("k", "home", "edited", 200)
    assert endpoints.is_wrong("k", "new home", "roamed", 300)


def test_an_unreadable_dump_does_not_leak_the_private_key():
    with pytest.raises(HostError) as error:
        Device.parse("SECRET\tpublic\n")
    assert "SECRET" not in str(error.value)


def test_reconnects_are_spread_out_and_bounded():
    delays = {process.reconnect_delay(3600) for _ in range(100)}
    assert len(delays) == 100
    assert 5 <= min(delays) <= max(delays) <= 10


def test_the_agents_command_loads_nothing_of_the_operator():
    code = "import sys, nodemesh.cli.main, nodemesh.agent.process; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert not {"kopf", "kubernetes", "pydantic", "rich"} & set(loaded.stdout.split())


@in_a_loop
async def test_what_a_reboot_took_away_is_no_drift_even_if_it_comes_back_late(tmp_path):
    machine = await started(tmp_path)
    await machine.apply(1)
    first, second = machine.steps
    second.fails = {1}
    assert await machine.start(rebooted=True) == Drift(remaining=("second: failed",))

    first.live, second.fails = None, set()
    assert await machine.host.repair() == Drift(repaired=("first: it differs",))
    second.live = None
    assert await machine.host.repair() == Drift(repaired=("second: it differs",))


@in_a_loop
async def test_what_changed_while_only_the_agent_was_away_is_drift(tmp_path):
    machine = await started(tmp_path)
    await machine.apply(1)
    machine.steps[0].live = None
    assert await machine.start() == Drift(repaired=("first: it differs",))
