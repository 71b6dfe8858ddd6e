"""The table `inet nodemesh`, replaced in one transaction. No other table is touched."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable

from nodemesh.agent.core.subsystem import Observation, Subsystem
from nodemesh.agent.features.firewall import forwarding, nft, ruleset
from nodemesh.agent.features.firewall.nft import TABLE, Json
from nodemesh.agent.linux import kernel, programs, versions
from nodemesh.agent.linux.programs import HostError
from nodemesh.protocol import steps
from nodemesh.protocol.mesh import Assignment

# Adding first makes the deletion succeed whether or not the table is there.
_CLEAR = [{"add": {"table": TABLE}}, {"delete": {"table": TABLE}}]


def _parts(objects: list[Json]) -> dict[str, list[Json]]:
    """Group a table's objects for comparison: each chain with its rules in order, each set."""
    parts = defaultdict(list)
    for entry in objects:
        ((kind, fields),) = entry.items()
        fields = {name: value for name, value in fields.items() if name != "handle"}
        if kind == "set":
            fields["type"] = nft.plain_type(fields["type"])
        if kind == "set" and fields["name"] == ruleset.PAUSED:
            fields = {"name": ruleset.PAUSED}
        if "elem" in fields:
            fields["elem"] = sorted(fields["elem"], key=str)
        if kind == "rule":
            parts[f"chain {fields['chain']}"].append(fields)
        elif kind != "metainfo":
            parts[f"{kind} {fields.get('name')}"].append(fields)
    return parts


def differences(live: list[Json], wanted: list[Json]) -> list[str]:
    found, needed = _parts(live), _parts(wanted)
    return [
        *(f"{part} is missing" for part in needed if part not in found),
        *(
            f"{part} was changed"
            for part in needed
            if found.get(part, needed[part]) != needed[part]
        ),
        *(f"{part} was added" for part in found if part not in needed),
    ]


class _OwnChanges:
    """Our own transactions are verified where they are made, and are news to nobody."""

    def __init__(self) -> None:
        self._count = 0
        self.lock = asyncio.Lock()

    async def make(self, commands: list[Json]) -> None:
        async with self.lock:
            await nft.transact(commands)
            self._count += 1

    def others(self) -> int:
        return kernel.nftables_generation() - self._count


_own = _OwnChanges()
# A number that moves whenever anyone else has changed nftables.
foreign_generation = _own.others


async def _listing() -> list[Json] | None:
    try:
        listed = await programs.run_json("nft", "list", "table", *TABLE.values())
    except HostError as error:
        if "No such file or directory" in str(error):
            return None
        raise
    return list(listed["nftables"])


@contextlib.asynccontextmanager
async def pausing(ports: Iterable[int]) -> AsyncIterator[None]:
    """Let no new TCP connection in for a moment. Its client tries again after a second."""
    where = ("inet", TABLE["name"], ruleset.PAUSED)
    elements = ", ".join(f"{port} timeout 2s" for port in ports)
    await programs.run("nft", "add", "element", *where, f"{{ {elements} }}")
    try:
        yield
    finally:
        await programs.run("nft", "flush", "set", *where)


class Firewall(Subsystem):
    name = steps.FIREWALL
    guards = steps.WIREGUARD
    grants_access = True
    foundation = True

    def __init__(self) -> None:
        self._live = kernel.CachedRead(_listing, kernel.nftables_generation)
        self._rendered: tuple[Assignment, forwarding.OwnTraffic | None, list[Json]] | None = None

    async def check(self, wanted: Assignment) -> None:
        await versions.locate("nft")

    async def observe(self, wanted: Assignment) -> Observation:
        live = await self._live()
        if live is None:
            return Observation(["the table inet nodemesh is missing"])
        return Observation(differences(live, self._render(wanted)))

    async def apply(self, wanted: Assignment) -> None:
        await _own.make([*_CLEAR, *({"add": entry} for entry in self._render(wanted))])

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
        if await _listing() is not None:
            raise HostError("the table inet nodemesh is still there")
        return "the table inet nodemesh is gone"

    def _render(self, wanted: Assignment) -> list[Json]:
        own, last = forwarding.own_traffic() if wanted.forwards else None, self._rendered
        if last is None or last[0] is not wanted or last[1] != own:
            last = (wanted, own, ruleset.render(wanted, own))
        self._rendered = last
        return last[2]
