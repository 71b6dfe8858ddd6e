"""The table `inet nodemesh`, replaced in one transaction. No other table is touched."""

import asyncio
import contextlib
import hashlib
import itertools
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable

import msgspec

from nodemesh.agent.core.subsystem import Observation, Subsystem
from nodemesh.agent.features.firewall import forwarding, nft, ruleset, sets
from nodemesh.agent.features.firewall.nft import TABLE, Json
from nodemesh.agent.linux import kernel, programs, versions
from nodemesh.agent.linux.programs import HostError
from nodemesh.protocol import steps
from nodemesh.protocol.mesh import Assignment

# Adding first makes the deletion succeed whether or not the table is there.
_CLEAR = [{"add": {"table": TABLE}}, {"delete": {"table": TABLE}}]


def _digests(objects: Iterable[Json]) -> dict[str, bytes]:
    """A digest of each part of a table: of each chain with its rules in order, and of each set."""
    parts: dict[str, bytes] = defaultdict(bytes)
    for entry in objects:
        ((kind, fields),) = entry.items()
        fields = {name: value for name, value in fields.items() if name != "handle"}
        if kind == "set":
            fields["type"] = nft.plain_type(fields["type"])
        if kind == "set" and fields["name"] == ruleset.PAUSED:
            fields = {"name": ruleset.PAUSED}
        if "elem" in fields:
            fields["elem"] = sorted(map(sets.without_prefix, fields["elem"]), key=str)
        if kind != "metainfo":
            part = f"chain {fields['chain']}" if kind == "rule" else f"{kind} {fields.get('name')}"
            encoded = msgspec.json.encode(fields, order="sorted")
            parts[part] = hashlib.sha256(parts[part] + encoded).digest()
    return dict(parts)


def _differences(found: dict[str, bytes], needed: dict[str, bytes]) -> list[str]:
    changed = (part for part in needed if part in found and found[part] != needed[part])
    return [
        *(f"{part} is missing" for part in needed if part not in found),
        *(f"{part} was changed" for part in changed),
        *(f"{part} was added" for part in found if part not in needed),
    ]


class _OwnChanges:
    """Counts our own transactions, so that they are not taken for someone else's changes."""

    def __init__(self) -> None:
        self._count, self._under_way = 0, False
        self.lock = asyncio.Lock()

    async def make(self, commands: Iterable[Json]) -> None:
        async with self.lock:
            self._under_way = True
            try:
                await nft.transact(commands)
            finally:
                self._under_way = False
            self._count += 1

    def others(self) -> int:
        """The kernel counts ours before we do, so meanwhile every call returns a new number."""
        if self._under_way:
            return -time.monotonic_ns()
        return kernel.nftables_generation() - self._count


_own = _OwnChanges()
# A number that moves whenever anyone else has changed nftables.
foreign_generation = _own.others


async def _read_table() -> dict[str, bytes] | None:
    undecoded = dict[str, list[msgspec.Raw]]
    try:
        listing = await programs.run_json("nft", "list", "table", *TABLE.values(), kind=undecoded)
    except HostError:
        if b"table inet nodemesh" in (await programs.run("nft", "list", "tables")).splitlines():
            raise
        return None
    return _digests(map(msgspec.json.decode, listing["nftables"]))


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
        self._live = kernel.CachedRead(_read_table, kernel.nftables_generation)
        self._last: tuple[Assignment, forwarding.OwnTraffic | None, dict[str, bytes]] | None = None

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
        return Observation(_differences(live, self._needed(wanted)))

    async def apply(self, wanted: Assignment) -> None:
        objects = ruleset.render(wanted, forwarding.own_traffic(wanted))
        await _own.make(itertools.chain(_CLEAR, ({"add": entry} for entry in objects)))

    async def watch(self, repair_requested: asyncio.Event) -> None:
        announced, seen = asyncio.Event(), foreign_generation()
        with kernel.watch(kernel.NFTABLES, announced):
            while await announced.wait():
                async with _own.lock:  # By then, a change of our own is known as one.
                    announced.clear()
                    before, seen = seen, foreign_generation()
                if seen != before:
                    repair_requested.set()

    async def remove(self) -> str:
        if not programs.installed("nft"):
            return "nft is not installed, so no table was looked for"
        await _own.make(_CLEAR)
        if await _read_table() is not None:
            raise HostError("the table inet nodemesh is still there")
        return "the table inet nodemesh is gone"

    def _needed(self, wanted: Assignment) -> dict[str, bytes]:
        own, last = forwarding.own_traffic(wanted), self._last
        if last is None or last[0] is not wanted or last[1] != own:
            last = self._last = (wanted, own, _digests(ruleset.render(wanted, own)))
        return last[2]
