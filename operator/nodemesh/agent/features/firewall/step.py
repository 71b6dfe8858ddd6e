"""The table `inet nodemesh`, replaced in one transaction. No other table is touched."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable

from nodemesh.agent.core.subsystem import Observation, Subsystem
from nodemesh.agent.features.firewall import forwarding, held_ports, ruleset, tables
from nodemesh.agent.features.firewall.nft import TABLE
from nodemesh.agent.linux import kernel, programs, versions
from nodemesh.agent.linux.programs import HostError
from nodemesh.protocol import steps
from nodemesh.protocol.access import PortKey
from nodemesh.protocol.mesh import Assignment

# What the rules depend on in the host's live state.
_Facts = tuple[forwarding.OwnTraffic | None, frozenset[PortKey]]


def _facts(wanted: Assignment) -> _Facts:
    return forwarding.own_traffic(wanted), held_ports.find(wanted)


@contextlib.asynccontextmanager
async def pausing(ports: Iterable[int]) -> AsyncIterator[None]:
    """Let no new TCP connection in for a moment. Its client tries again after a second."""
    where = f"inet {TABLE['name']} {ruleset.PAUSED}"
    elements = ", ".join(f"{port} timeout 2s" for port in ports)
    listed = f"element {where} {{ {elements} }}"
    await programs.run("nft", f"add {listed}")
    try:
        yield
    finally:
        # The other Caddy may have ports in the set, and ours may have expired.
        await programs.run("nft", f"add {listed}; delete {listed}")


class Firewall(Subsystem):
    name = steps.FIREWALL
    guards = steps.WIREGUARD
    foundation = True

    def __init__(self) -> None:
        self._live = kernel.CachedRead(lambda: tables.read(TABLE), kernel.nftables_generation)
        self._last: tuple[Assignment, _Facts, dict[str, bytes]] | None = None

    def could_cut_off(self, held: Assignment | None, wanted: Assignment) -> bool:
        """Rules cannot: they judge only what comes from the mesh, and let replies through."""
        return held is None or held.mesh.network != wanted.mesh.network

    async def check(self, wanted: Assignment) -> None:
        await versions.locate("nft")

    async def observe(self, wanted: Assignment) -> Observation:
        try:
            live = await self._live()
        except HostError as error:
            # nft 1.0.6 may fail to list a table that was given a flag. Replacing it mends that.
            return Observation([str(error)])
        if live is None:
            return Observation(["the table inet nodemesh is missing"])
        return Observation(tables.differences(live, self._needed(wanted)))

    async def apply(self, wanted: Assignment) -> None:
        await tables.replace(TABLE, ruleset.render(wanted, *_facts(wanted)))

    async def watch(self, repair_requested: asyncio.Event) -> None:
        await tables.watch(repair_requested)

    async def remove(self) -> str:
        if not programs.installed("nft"):
            return "nft is not installed, so no table was looked for"
        await tables.replace(TABLE, ())
        if await tables.read(TABLE) is not None:
            raise HostError("the table inet nodemesh is still there")
        return "the table inet nodemesh is gone"

    def _needed(self, wanted: Assignment) -> dict[str, bytes]:
        facts, last = _facts(wanted), self._last
        if last is None or last[0] is not wanted or last[1] != facts:
            last = self._last = (wanted, facts, tables.digests(ruleset.render(wanted, *facts)))
        return last[2]
