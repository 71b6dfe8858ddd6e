"""The shape of a subsystem."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Set
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from nodemesh.agent.core.reporter import Reporter
from nodemesh.agent.install.engines import Engines
from nodemesh.agent.linux.ports import PortGuard
from nodemesh.protocol.mesh import Assignment
from nodemesh.protocol.messages import CertifyRequest, Issued
from nodemesh.protocol.steps import Permission


class ReachablePeers:
    """The peers that answer through the tunnel."""

    def __init__(self) -> None:
        self.names: frozenset[str] = frozenset()
        self.on_change: Callable[[], None] = lambda: None

    def update(self, names: Set[str]) -> None:
        if names != self.names:
            self.names = frozenset(names)
            self.on_change()


@dataclass(frozen=True)
class AgentContext:
    """What the agent lends to its subsystems."""

    folder: Path
    allowed: frozenset[Permission]
    tasks: asyncio.TaskGroup
    certify: Callable[[CertifyRequest], Awaitable[Issued]]
    engines: Engines = field(default_factory=Engines)
    reporter: Reporter = field(default_factory=Reporter)
    reachable_peers: ReachablePeers = field(default_factory=ReachablePeers)
    repair_requested: asyncio.Event = field(
        default_factory=asyncio.Event
    )  # Asks for a repair round.

    @cached_property
    def ports(self) -> PortGuard:
        return PortGuard(self.tasks, self.reporter, self.repair_requested.set)


@dataclass(frozen=True)
class Observation:
    differences: list[str]
    facts: dict[str, int] = field(default_factory=dict)
    upkeep: bool = False  # An apply is due that mends nothing, such as a renewal.


class Subsystem(ABC):
    """Methods raise HostError, and judge by the host's live state alone."""

    name: str
    version = 1
    # Later subsystems are not repaired while this one is broken.
    foundation = False
    # It holds what cannot be made again, so only a leave removes it, and never a rollback.
    holds_user_data = False

    async def prepare(self, wanted: Assignment) -> None:  # noqa: B027
        """At the agent's start, do what cannot wait until the earlier steps have been repaired."""

    async def check(self, wanted: Assignment) -> None:  # noqa: B027
        """Refuse what cannot work or would harm the host, before anything is changed."""

    @abstractmethod
    async def observe(self, wanted: Assignment) -> Observation: ...

    @abstractmethod
    async def apply(self, wanted: Assignment) -> None:
        """Change in place what differs."""

    async def attend(self, wanted: Assignment) -> None:  # noqa: B027
        """Have any background work follow this assignment, which is now in place."""

    def settle(self, wanted: Assignment) -> None:  # noqa: B027
        """This assignment is proved in every step, so drop what only a rollback would need."""

    def resume(self) -> None:  # noqa: B027
        """Go on with work that the agent's last run left, whether or not the mesh is up."""

    async def drain(self) -> None:  # noqa: B027
        """The host is shutting down. Take on no more work, and return when peers send none."""

    @abstractmethod
    async def remove(self) -> str:
        """Remove all traces with no memory of what was there, and say what was verified."""


async def end(task: asyncio.Task[None] | None) -> None:
    if task:
        task.cancel()
        await asyncio.wait([task])
