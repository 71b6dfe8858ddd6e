"""The firewall's counters, and its record of the connections that it dropped.

The kernel keeps both in the table itself, so they need no log and no running agent. They start
afresh whenever the table is replaced.
"""

from collections import Counter as Tally
from collections.abc import Iterable, Iterator
from ipaddress import IPv4Address

from nodemesh.agent.features.firewall import nft
from nodemesh.agent.features.firewall.nft import COUNTER, DROP, TABLE, Json, rule
from nodemesh.agent.linux import programs
from nodemesh.agent.linux.programs import HostError
from nodemesh.protocol.diagnosis import (
    DROP_SECONDS,
    MAX_DROPS,
    Counter,
    Drop,
    FirewallCounters,
    Transport,
)
from nodemesh.protocol.directory import Directory
from nodemesh.protocol.mesh import Assignment

_CHAIN = "dropping"
# Each set holds the source, destination and port of recent drops.
DROP_SETS: dict[str, Transport] = {"dropped-tcp": "tcp", "dropped-udp": "udp"}
_SET_SIZE = 1024
_RATE = {"limit": {"rate": 100, "burst": 200, "per": "second"}}

# The statements that end a rule whose drops are counted and recorded.
RECORDED_DROP = (COUNTER, nft.goto(_CHAIN))


def recording() -> Iterator[Json]:
    """The drop is a rule of its own, so it holds when a set is full or the rate is exceeded."""
    yield nft.chain(_CHAIN)
    for name, protocol in DROP_SETS.items():
        kinds = ["ipv4_addr", "ipv4_addr", "inet_service"]
        yield nft.named_set(name, kinds, "timeout", [], size=_SET_SIZE, timeout=DROP_SECONDS)
        fields = (("ip", "saddr"), ("ip", "daddr"), (protocol, "dport"))
        key = {"concat": [nft.payload(*field) for field in fields]}
        update = {"set": {"op": "update", "elem": key, "set": f"@{name}"}}
        # A late answer to a closed connection has no direction, and is no attempt to connect.
        of_a_client = (nft.ORIGINAL, nft.header(protocol, "dport", 0, "!="))
        yield rule(_CHAIN, "record", *of_a_client, _RATE, update)
    yield rule(_CHAIN, "drop", DROP)


def left_out(objects: Iterable[Json]) -> Iterator[Json]:
    """The same firewall, for a kernel that cannot count or cannot record."""
    for entry in objects:
        if line := entry.get("rule"):
            if line["chain"] != _CHAIN:
                yield {"rule": {**line, "expr": [each for each in line["expr"] if each != COUNTER]}}
            elif line["expr"] == [DROP]:
                yield entry
        elif entry.get("set", {}).get("name") not in DROP_SETS:
            yield entry


def _counters(rules: list[Json]) -> tuple[Counter, ...]:
    """A user's rule may have several lines, which share its comment."""
    packets, sizes = Tally[str](), Tally[str]()
    for line in rules:
        for counter in (each["counter"] for each in line["expr"] if "counter" in each):
            packets[line.get("comment", "")] += counter["packets"]
            sizes[line.get("comment", "")] += counter["bytes"]
    return tuple(Counter(label, packets[label], sizes[label]) for label in packets)


def _drops(listed: Json, directory: Directory) -> Iterator[Drop]:
    for element in (entry["elem"] for entry in listed.get("elem", ())):
        *addresses, port = element["val"]["concat"]
        source, destination = map(IPv4Address, addresses)
        age = max(0, DROP_SECONDS - element.get("expires", 0))
        names = (directory.name_of(source), directory.name_of(destination))
        yield Drop(age, source, destination, DROP_SETS[listed["name"]], port, *names)


async def read(wanted: Assignment) -> FirewallCounters:
    objects = (await programs.run_json("nft", "list", "table", *TABLE.values()))["nftables"]
    sets = [entry["set"] for entry in objects if entry.get("set", {}).get("name") in DROP_SETS]
    if not sets:
        raise HostError(
            "cannot tell: this host's firewall counts nothing, since an older agent wrote it or "
            "the kernel lacks nft_limit or nft_counter; see `journalctl -u nodemesh-agent`"
        )
    directory = Directory(wanted.mesh)
    drops = [drop for listed in sets for drop in _drops(listed, directory)]
    drops.sort(key=lambda drop: drop.seconds_ago)
    counters = _counters([entry["rule"] for entry in objects if "rule" in entry])
    return FirewallCounters(counters, tuple(drops[:MAX_DROPS]), len(drops[MAX_DROPS:]))
