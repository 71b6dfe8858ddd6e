"""How each peer is reached: by which endpoint, through which relay, and with which MTU.

These are decisions only. Time and what was heard are passed in.
"""

from collections import deque
from collections.abc import Container
from dataclasses import dataclass, field
from ipaddress import ip_address

from nodemesh.protocol.mesh import Assignment, Endpoint, Member
from nodemesh.protocol.reach import is_public

SMALL = 64
# The tunnel MTUs that are tried on a path that drops large packets.
_PROBE_SIZES = (1412, 1400, 1380, 1360, 1340, 1320, 1300, 1280, 1240, 1200, 1100, 1000, 800)
SMALLEST_MTU = 576
_ROUNDS_TO_CONFIRM = 3
_DEAD_AFTER = 6
_FIRST_CONTACT_SECONDS = 3
# From a host that ignores pings, only WireGuard's keepalive is sure to come, after ten seconds.
_DEAD_AFTER_WITHOUT_PINGS = 14
# WireGuard repeats a handshake every five seconds, so each endpoint gets one.
_SECONDS_PER_ENDPOINT = 5.5
# Two handshakes that cross cancel each other for five seconds, so one side waits at first.
_HANDSHAKE_DELAY = 0.7
# The seconds between rounds of pings: to a new peer, to a silent one, and to one that answers.
_NEW_INTERVAL, _RETRY_INTERVAL, _IDLE_INTERVAL = 0.25, 1, 5
# When one end of a relayed path goes direct, the other must notice before the first gives up.
_RELAYED_INTERVAL = 2
_LONGEST_BACKOFF = 60
NAT_KEEPALIVE, PROBE_KEEPALIVE = 25, 5


def candidates(me: Member, peer: Member) -> list[Endpoint]:
    """Where the peer may be, the most likely first."""
    if peer.endpoint:
        return [peer.endpoint]
    families = {ip_address(address).version for address in me.addresses}
    same_nat = peer.seen_from is not None and peer.seen_from == me.seen_from
    hosts = dict.fromkeys([*peer.addresses, *([peer.seen_from] if peer.seen_from else [])])
    usable = [host for host in hosts if ip_address(host).version in families]
    return [Endpoint(host) for host in sorted(usable, key=lambda host: is_public(host) == same_nat)]


@dataclass
class Path:
    created: float
    endpoint: Endpoint | None = None
    relay: str | None = None
    mtu: int | None = None  # Set if it is below the interface's.
    working: bool = False
    was_direct: bool = False  # When it was last heard.
    answers_pings: bool = False
    shook_hands: bool = False
    reset: bool = False  # The endpoint is to be set again, whatever WireGuard has learned.
    next_round: float = 0
    silent_since: float | None = None  # When the first of the unanswered rounds went out.
    _largest: int = 0  # The largest answer in this round.
    _rounds: deque[int] = field(default_factory=lambda: deque(maxlen=_ROUNDS_TO_CONFIRM))
    _endpoint_since: float = 0

    @property
    def decision(self) -> object:
        return self.endpoint, self.relay, self.mtu, self.reset

    def heard(self, size: int = 0) -> None:
        self.working, self.silent_since, self._largest = True, None, max(self._largest, size)
        self.answers_pings |= size > 0
        self.was_direct = not self.relay

    def begin_round(self, now: float, mtu: int, peers: int) -> list[int]:
        """Return the sizes of the pings to send."""
        if self._largest:
            self._rounds.append(self._largest)
        if len(self._rounds) == _ROUNDS_TO_CONFIRM:
            self.mtu = None if max(self._rounds) >= mtu else max(*self._rounds, SMALLEST_MTU)
        narrow = bool(self._rounds) and self._rounds[-1] < mtu
        settled = self._largest and self._largest >= (self.mtu or mtu)
        # A large mesh sends about one round a second in all.
        idle = _RELAYED_INTERVAL if self.relay else max(_IDLE_INTERVAL, peers)
        new = now - self.created < _FIRST_CONTACT_SECONDS
        self.next_round = now + (idle if settled else _NEW_INTERVAL if new else _RETRY_INTERVAL)
        self._largest, self.silent_since = 0, self.silent_since or now
        return [SMALL, mtu, *(size for size in _PROBE_SIZES if narrow and size < mtu)]

    def retry_soon(self, now: float) -> None:
        """After a round that got no answer, do not wait for the usual interval."""
        if self.silent_since is not None and not self._largest:
            self.next_round = min(self.next_round, max(now, self.silent_since + _RETRY_INTERVAL))

    def forget_sizes(self) -> None:
        self._rounds.clear()
        self.next_round = 0

    def is_dead(self, now: float) -> bool:
        timeout = _DEAD_AFTER if self.working else _FIRST_CONTACT_SECONDS
        if self.shook_hands and not self.answers_pings:
            timeout = _DEAD_AFTER_WITHOUT_PINGS
        return self.silent_since is not None and now - self.silent_since >= timeout

    def try_next(self, now: float, options: list[Endpoint], backoff: float) -> None:
        """The search rests for `backoff` at the likeliest endpoint."""
        stay = max(_SECONDS_PER_ENDPOINT, backoff if self.endpoint in options[:1] else 0)
        if options and now - max(self._endpoint_since, self.created) >= stay:
            position = options.index(self.endpoint) + 1 if self.endpoint in options else 0
            self.endpoint = options[position % len(options)]
            self.reset, self._endpoint_since = True, now


class Paths:
    def __init__(self) -> None:
        self.by_peer: dict[str, Path] = {}
        self.changed = 0.0  # When a peer last came, went or moved.

    def backoff(self, now: float) -> float:
        """The seconds between searches for a better path: a tenth of the time without a change."""
        return min(max(1, (now - self.changed) / 10), _LONGEST_BACKOFF)

    def of(self, wanted: Assignment, name: str, now: float) -> Path:
        """A path that works is kept, unless the spec names the endpoint."""
        peer = wanted.peers[name]
        if name not in self.by_peer:
            self.by_peer[name] = Path(now, next_round=now + _HANDSHAKE_DELAY * (wanted.node > name))
        path = self.by_peer[name]
        if peer.endpoint or not (path.working and path.endpoint):
            options = candidates(wanted.me, peer)
            if path.endpoint not in options:
                path.endpoint = next(iter(options), None)
        if path.relay and not (path.relay in wanted.peers and wanted.peers[path.relay].relay):
            path.relay = None
        return path

    def of_all(self, wanted: Assignment, now: float) -> dict[str, Path]:
        return {name: self.of(wanted, name, now) for name in wanted.peers}

    def decide(
        self, wanted: Assignment, heard_directly: set[str], now: float, failed: Container[str] = ()
    ) -> None:
        paths = self.of_all(wanted, now)
        for name in heard_directly:
            if paths[name].relay:
                paths[name].relay = None
                paths[name].forget_sizes()
            paths[name].heard()
        # Both ends must choose the same relay, so they take the first by name.
        relays = sorted(
            n for n, p in paths.items() if wanted.peers[n].relay and p.working and not p.relay
        )
        for name, path in paths.items():
            dead = path.is_dead(now)
            if dead and path.working:
                path.working, self.changed = False, now
            if dead or path.relay:
                path.try_next(now, candidates(wanted.me, wanted.peers[name]), self.backoff(now))
                relay = next((relay for relay in relays if relay != name), None)
                # No relay reaches a failed host, so await it on the path by which it will return.
                awaited = dead and name in failed and (path.was_direct or wanted.me.relay)
                if awaited and self.backoff(now) > 1:
                    relay = None
                # After the agent's restart, a relay in use has yet to answer for the first time.
                untried = path.relay and not (
                    paths[path.relay].working or paths[path.relay].is_dead(now)
                )
                if relay != path.relay and not untried:
                    path.relay = relay
                    path.forget_sizes()
