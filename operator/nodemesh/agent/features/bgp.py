"""BIRD on a speaker: it announces the mesh's ranges, and touches no route of the host's."""

import asyncio
import contextlib
import re
import shutil
from ipaddress import IPv4Address

from nodemesh.agent.core.subsystem import AgentContext, Observation, Subsystem, end
from nodemesh.agent.linux import daemons, versions
from nodemesh.agent.linux.daemons import Daemon
from nodemesh.agent.linux.programs import HostError
from nodemesh.errors import one_line
from nodemesh.files import write_atomically
from nodemesh.listeners import Port
from nodemesh.protocol import steps
from nodemesh.protocol.mesh import Assignment, Bgp, Neighbor
from nodemesh.protocol.services import user_id

_USER = "bird"
_HOME = daemons.RUN_FOLDER / "bgp"
_CONFIG, _SOCKET = _HOME / "bird.conf", _HOME / "bird.ctl"
_TIMEOUT = 5
_WATCH_EVERY = 2
_PORT = Port("tcp", 179, IPv4Address("0.0.0.0"))
# BIRD disables a session for which it cannot listen, and never tries again by itself.
_NOT_LISTENING = "Error: No listening socket"
_REMEDY = "stop that program, or make another node the speaker"


def _protocol(neighbor: Neighbor) -> str:
    return f"to_{neighbor.address}".replace(".", "_")


def _marker(wanted: Assignment, bgp: Bgp) -> str:
    """Names an empty protocol, by which BIRD shows which configuration it runs."""
    return f"config_{daemons.digest_of(bgp.asn, bgp.neighbors, wanted.me.address)}"


def configuration(wanted: Assignment, bgp: Bgp) -> str:
    routes = " ".join(f"route {block} unreachable;" for block in wanted.mesh.network.ranges)
    sessions = (
        f"protocol bgp {_protocol(neighbor)} {{\n"
        f"  local as {bgp.asn}; neighbor {neighbor.address} as {neighbor.asn}; direct;\n"
        "  hold time 30; connect delay time 1; connect retry time 5; error wait time 2, 30;\n"
        '  ipv4 { import none; export where proto = "ranges"; next hop self; };\n}'
        for neighbor in bgp.neighbors
    )
    lines = [
        "log stderr { warning, error, auth, fatal, bug };",
        f"router id {wanted.me.address};",
        "protocol device {}",
        f"protocol static ranges {{ ipv4; {routes} }}",
        f"protocol static {_marker(wanted, bgp)} {{ ipv4; }}",
        *sessions,
    ]
    return "\n".join([*lines, ""])


async def _command(command: str) -> list[str]:
    """Each line of a reply has a code or a space in front, and the last has both."""
    try:
        async with asyncio.timeout(_TIMEOUT):
            reader, writer = await asyncio.open_unix_connection(_SOCKET)
            with contextlib.closing(writer):
                await reader.readuntil(b"\n")
                writer.write(f"{command}\n".encode())
                lines: list[str] = []
                while not (lines and re.match(r"\d{4} ", lines[-1])):
                    lines.append((await reader.readuntil(b"\n")).decode(errors="replace"))
    except (OSError, EOFError) as error:
        raise HostError(f"BIRD does not answer: {str(error) or 'timed out'}") from None
    if lines[-1].startswith(("8", "9")):
        raise HostError(f"BIRD refused: {one_line(lines[-1][5:])}")
    return [re.sub(r"^\d{4}[- ]", "", line) for line in lines]


async def _protocols() -> dict[str, tuple[str, str]]:
    """Each protocol's state, and the details that BIRD gives."""
    rows = (line.split() for line in await _command("show protocols"))
    return {row[0]: (row[3], " ".join(row[5:])) for row in rows if len(row) > 4}


class Speaker(Subsystem):
    name = steps.BGP
    needs = (steps.FORWARDING,)

    def __init__(self, context: AgentContext) -> None:
        self._context = context
        self._daemon = Daemon("bird", context.repair_requested.set)
        self._bgp: Bgp | None = None
        self._task: asyncio.Task[None] | None = None

    async def observe(self, wanted: Assignment) -> Observation:
        if (bgp := wanted.speaks) is None:
            return Observation(["BIRD is still running"] if self._daemon.running else [])
        try:
            live = await _protocols()
        except HostError as error:
            return Observation([str(error)])
        if _marker(wanted, bgp) not in live:
            return Observation(["BIRD has another configuration"])
        needed = ("ranges", *map(_protocol, bgp.neighbors))
        # A session that waits after an error says so; one that was disabled says nothing.
        off = [name for name in needed if live.get(name, ("down", "")) == ("down", "")]
        return Observation(
            [f"BIRD's protocol {name} is missing or disabled" for name in off],
            upkeep=("down", _NOT_LISTENING) in live.values() and not _PORT.taken(),
        )

    async def apply(self, wanted: Assignment) -> None:
        if (bgp := wanted.speaks) is None:
            await self.remove()
            return
        daemons.private_folder(_HOME, _USER)
        write_atomically(_CONFIG, configuration(wanted, bgp).encode(), owner=user_id(_USER))
        try:
            await _protocols()
        except HostError:
            await self._context.engines.provide("bird")
            bird = await versions.locate("bird")
            user = daemons.unprivileged(_USER, "net_bind_service", "net_admin", "net_raw")
            command = [*user, bird, "-f", "-c", str(_CONFIG), "-s", str(_SOCKET)]
            await self._daemon.start(command, "1")
        else:
            await _command(f'configure "{_CONFIG}"')
            await _command("enable all")

        async def settled() -> None:
            if differences := (await self.observe(wanted)).differences:
                raise HostError(differences[0])

        await self._daemon.until(settled)

    async def attend(self, wanted: Assignment) -> None:
        self._bgp = wanted.speaks
        if self._bgp:
            await self._report()
            self._task = self._task or self._context.tasks.create_task(self._watch())

    async def remove(self) -> str:
        await end(self._task)
        self._task = self._bgp = None
        await self._daemon.remove()
        shutil.rmtree(_HOME, ignore_errors=True)
        self._context.reporter.post(sessions={})
        return "no BIRD runs"

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_EVERY)
            await self._report()

    async def _report(self) -> None:
        live = {}
        with contextlib.suppress(HostError):
            live = await _protocols()
        states = {
            str(neighbor.address): live.get(_protocol(neighbor), ("", ""))[1] or "not running"
            for neighbor in (self._bgp.neighbors if self._bgp else ())
        }
        if _NOT_LISTENING in states.values():
            try:
                await self._context.ports.require_free(_PORT, remedy=_REMEDY)
            except HostError as error:
                states = dict.fromkeys(states, str(error))
        # A session that is down cycles through three states, which are reported as one.
        sessions = {
            peer: re.sub("^(Idle|Connect|Active)", "Connecting", s) for peer, s in states.items()
        }
        self._context.reporter.post(sessions=sessions)
