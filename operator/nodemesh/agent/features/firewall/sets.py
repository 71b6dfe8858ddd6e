"""Matching many addresses or ports in one rule, through a named set."""

import hashlib
from collections.abc import Iterable, Iterator
from ipaddress import IPv4Address, IPv4Network
from typing import Any

import msgspec

from nodemesh.agent.features.firewall import nft
from nodemesh.agent.features.firewall.nft import Json
from nodemesh.protocol.access import Block
from nodemesh.protocol.mesh import PortRange

_LONGEST_NAME = 31  # In older kernels.


def _merged(spans: Iterable[tuple[int, int]]) -> list[list[int]]:
    """The kernel refuses a set whose ranges overlap."""
    merged: list[list[int]] = []
    for first, last in sorted(spans):
        if merged and first <= merged[-1][1] + 1:
            merged[-1][1] = max(last, merged[-1][1])
        else:
            merged.append([first, last])
    return merged


def _span(block: Block) -> tuple[int, int]:
    if isinstance(block, IPv4Address):
        return int(block), int(block)
    return int(block.network_address), int(block.broadcast_address)


def _element(first: object, last: object) -> Any:
    return first if first == last else {"range": [first, last]}


def without_prefix(listed: Any) -> Any:
    """An element as it was written. nft lists a range as a prefix where it can."""
    if isinstance(listed, dict) and (prefix := listed.get("prefix")):
        block = IPv4Network((prefix["addr"], prefix["len"]), strict=False)
        return _element(str(block[0]), str(block[-1]))
    return listed


def addresses(field: str, blocks: Iterable[Block], name: str = "") -> Json:
    spans = _merged(map(_span, blocks))
    elements = [_element(str(IPv4Address(first)), str(IPv4Address(last))) for first, last in spans]
    return {"lookup": ("ip", field, "ipv4_addr", elements, name)}


def ports(ranges: tuple[PortRange, ...]) -> Iterator[Json]:
    """One match for each protocol."""
    for protocol in sorted({span.protocol for span in ranges}):
        spans = _merged((span.first, span.last) for span in ranges if span.protocol == protocol)
        elements = [_element(*span) for span in spans]
        if len(elements) == 1:
            yield nft.header(protocol, "dport", elements[0])
        else:
            yield {"lookup": (protocol, "dport", "inet_service", elements, "")}


def declare(objects: Iterable[Json]) -> Iterator[Json]:
    """Turn the rules' lookups into matches, and declare each set before its first use.

    Lookups with the same elements share one set, which the first of them names.
    """
    names: dict[str, str] = {}
    for entry in objects:
        statements = entry["rule"]["expr"] if "rule" in entry else []
        for position, statement in enumerate(statements):
            if "lookup" in statement:
                protocol, field, kind, elements, name = statement["lookup"]
                digest = hashlib.sha256(msgspec.json.encode([kind, elements])).hexdigest()
                if digest not in names:
                    names[digest] = name if 0 < len(name) <= _LONGEST_NAME else f"x{digest[:20]}"
                    yield nft.named_set(names[digest], kind, "interval", elements)
                statements[position] = nft.header(protocol, field, f"@{names[digest]}")
        yield entry
