"""Which of the hosts that an ingress node sends to are dead."""

import asyncio
from collections.abc import Iterable
from ipaddress import IPv4Address

from nodemesh.agent.core.subsystem import ReachablePeers
from nodemesh.agent.linux import echo

# Rounds of a second each. They are counted and not timed, so a stalled agent blames nobody.
_SILENT_ROUNDS = 10
_PING_BYTES = 64


class Liveness:
    """Connections are ended on its word, so it wants two signs.

    Pings alone would condemn a host that ignores them, and gossip alone one whose Serf has crashed.
    """

    def __init__(self, peers: ReachablePeers) -> None:
        self._peers = peers
        self._names: dict[IPv4Address, str] = {}
        self._unanswered: dict[IPv4Address, int] = {}

    def follow(self, hosts: Iterable[tuple[IPv4Address, str]]) -> None:
        self._names = dict(hosts)
        self._unanswered = {address: self._unanswered.get(address, 0) for address in self._names}

    def dead(self) -> set[str]:
        silent = {self._names[a] for a, count in self._unanswered.items() if count > _SILENT_ROUNDS}
        return {n for n in silent if n in self._peers.gossip_failed or n not in self._peers.names}

    def heard(self, address: IPv4Address, _size: int) -> None:
        if address in self._unanswered:
            self._unanswered[address] = 0

    def ask(self, send: echo.Send) -> None:
        for address in self._unanswered:
            self._unanswered[address] += 1
            send(address, _PING_BYTES)

    async def run(self) -> None:
        with echo.pinging(self.heard) as send:
            while True:
                self.ask(send)
                await asyncio.sleep(1)
