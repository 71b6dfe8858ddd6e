"""The agent's core, on subsystems that exist only in memory."""

import asyncio
import itertools
import json
import subprocess
import sys

import pytest

from nodemesh.agent import process
from nodemesh.agent.core.host import Host
from nodemesh.agent.core.subsystem import Observation, Subsystem
from nodemesh.agent.features.wireguard.endpoints import Endpoints
from nodemesh.agent.features.wireguard.wg import Device
from nodemesh.agent.linux import kernel
from nodemesh.agent.linux.programs import HostError
from nodemesh.protocol.messages import Apply, Drift, Position
from tests.support.simulated import new_public_key

ME = {
    "address": "10.0.0.1",
    "workloadCidr": "10.1.0.0/24",
    "publicKey": new_public_key(),
    "endpoint": {"host": "192.0.2.1"},
}


class Dial(Subsystem):
    """A subsystem whose whole state is the port that it was last set to."""

    version = 1

    def __init__(self, name):
        self.name, self.port, self.refuses = name, None, None

    async def check(self, wanted):
        pass

    async def observe(self, wanted):
        return Observation([] if self.port == wanted.mesh.network.port else ["the port differs"])

    async def apply(self, wanted):
        if wanted.mesh.network.port == self.refuses:
            raise HostError("refused")
        self.port = wanted.mesh.network.port

    async def remove(self):
        self.port = None
        return "gone"


class Machine:
    def __init__(self, folder):
        self.dials, self.proofs = [Dial("first"), Dial("second")], 0
        self.host = Host(folder, self.dials, self._prove)
        asyncio.run(self.host.boot())

    async def _prove(self, _):
        self.proofs += 1
        return True

    @property
    def ports(self):
        return [dial.port for dial in self.dials]

    def apply(self, revision, mesh_id="m", base=None):
        """Revision N sets the port to N."""
        network = {"cidr": "10.0.0.0/24", "workloadCidr": "10.1.0.0/16", "interface": "m0"}
        whole = {"network": network | {"port": revision}, "firewall": {}, "members": {"me": ME}}
        whole |= {"domain": "mesh.internal", "gossipKey": "key"}
        patch = {"network": {"port": revision}} if base else whole
        base = base and Position(mesh_id, base, "d")
        return asyncio.run(
            self.host.apply("team", "me", Apply(1, Position(mesh_id, revision, "d"), patch, base))
        )


def test_an_older_revision_is_refused_unless_it_is_of_another_mesh(tmp_path):
    machine = Machine(tmp_path)
    machine.apply(5)
    assert "older than revision 5" in machine.apply(4).error
    assert machine.ports == [5, 5]
    assert machine.apply(1, "other").error is None
    assert machine.ports == [1, 1]


def test_a_delta_is_applied_only_to_its_base(tmp_path):
    machine = Machine(tmp_path)
    machine.apply(1)
    assert "builds on revision 2" in machine.apply(3, base=2).error
    assert machine.apply(3, base=1).error is None
    assert Machine(tmp_path).ports == [3, 3]


def test_only_a_new_revision_is_proved(tmp_path):
    machine = Machine(tmp_path)
    machine.apply(1)
    machine.dials[0].port = None
    machine.apply(1)
    assert (machine.proofs, machine.ports) == (1, [1, 1])
    assert Machine(tmp_path).proofs == 0


def test_a_step_that_failed_is_never_applied_unproved_by_a_boot_or_a_repair(tmp_path):
    machine = Machine(tmp_path)
    machine.apply(1)
    machine.dials[1].refuses = 2
    assert [step.error for step in machine.apply(2).steps] == [None, "refused"]
    rebooted = Machine(tmp_path)
    assert rebooted.ports == [2, 1]
    assert rebooted.host.state.holds is None
    rebooted.apply(2)
    assert (rebooted.ports, rebooted.proofs) == ([2, 2], 1)


def test_a_step_that_fails_after_the_state_was_damaged_is_not_removed(tmp_path):
    (tmp_path / "state.json").write_text("{")
    machine = Machine(tmp_path)
    machine.dials[0].port, machine.dials[0].refuses = 1, 2
    assert machine.apply(2).steps[0].error == "refused"
    assert machine.ports[0] == 1


def test_a_reading_is_reused_only_while_its_generation_stands():
    generations, reads = iter([1, 1, 2]), itertools.count()

    async def read():
        return next(reads)

    reading = kernel.CachedRead(read, lambda: next(generations))
    assert [asyncio.run(reading()) for _ in range(3)] == [0, 0, 1]


def test_a_state_from_a_later_release_stops_the_agent_and_is_kept(tmp_path):
    (tmp_path / "state.json").write_text('{"version": 2}')
    with pytest.raises(HostError, match="format version 2"):
        Machine(tmp_path)
    assert json.loads((tmp_path / "state.json").read_text()) == {"version": 2}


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


def test_what_a_reboot_took_away_is_no_drift_even_if_it_comes_back_late(tmp_path):
    Machine(tmp_path).apply(1)
    first, second = dials = [Dial("first"), Dial("second")]
    host = Host(tmp_path, dials, None)
    second.refuses = 1
    assert asyncio.run(host.boot(rebooted=True)) == Drift(remaining=("second: refused",))

    first.port = second.refuses = None
    assert asyncio.run(host.repair()) == Drift(repaired=("first: the port differs",))
    second.port = None
    assert asyncio.run(host.repair()) == Drift(repaired=("second: the port differs",))


def test_what_changed_while_only_the_agent_was_away_is_drift(tmp_path):
    Machine(tmp_path).apply(1)
    host = Host(tmp_path, [Dial("first")], None)
    assert asyncio.run(host.boot()) == Drift(repaired=("first: the port differs",))
