"""Letting the mesh through firewalld, which since version 2.2 lets nobody else edit its table.

The agent changes only the runtime configuration and never reloads, because a reload discards
whatever the host's owner has not saved, such as the port of their SSH session. What is open is
read from the table, and `firewall-cmd` is run only to change it.
"""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Literal

from nodemesh.agent.features.firewall.foreign_rules import Chain, Flow, Match, Rule, Table, verdicts
from nodemesh.agent.linux import daemons, programs, versioned_files
from nodemesh.agent.linux.programs import HostError
from nodemesh.protocol import codec
from nodemesh.protocol.codec import MalformedError, Value

TABLE = "firewalld"

_RELOAD_TABLE = "firewalld_policy_drop"  # Refuses new connections while TABLE is rebuilt.
_TRUSTED = "trusted"
_BAN_ZONES = ("block", "drop")
_ZONE_CHAIN = re.compile(r"filter_IN_(?!policy_)(.+)")
# Settings carry no comment, so ours are listed here. The list ends with the boot, as they do.
_RECORD = daemons.RUN_FOLDER / "firewalld.json"
RECORD_VERSION = 1


class Setting(Value, order=True):
    zone: str
    kind: Literal["interface", "port"]
    value: str

    def arguments(self, verb: str) -> tuple[str, str]:
        return f"--zone={self.zone}", f"--{verb}-{self.kind}={self.value}"

    def __str__(self) -> str:
        return f"the {self.kind} {self.value} in firewalld's zone {self.zone}"


class _Record(Value):
    version: int
    added: frozenset[Setting]


def _added() -> frozenset[Setting]:
    with contextlib.suppress(FileNotFoundError, MalformedError):
        return codec.decode_stored(_RECORD.read_bytes(), _Record, RECORD_VERSION).added
    return frozenset()


def _record(added: frozenset[Setting]) -> None:
    if added:
        daemons.RUN_FOLDER.mkdir(mode=0o711, exist_ok=True)
        versioned_files.write(_RECORD, _Record(RECORD_VERSION, added))
    else:
        _RECORD.unlink(missing_ok=True)


def _bindings(table: Table) -> Iterator[tuple[str, tuple[Match, ...], list[Rule]]]:
    """Each zone in use, with what selects it and the rules that its input then passes."""
    for name, chain in table.chains.items():
        if name.startswith("filter_INPUT"):
            for matches, group in groupby(chain.rules, lambda rule: rule.matches):
                rules = [replace(rule, matches=()) for rule in group]
                for rule in rules:
                    if zone := _ZONE_CHAIN.fullmatch(rule.target):
                        yield zone[1], matches, rules


def _zone_of(table: Table, interface: str) -> str | None:
    bound = (Match("iifname", (interface,)),)
    return next((zone for zone, matches, _ in _bindings(table) if matches == bound), None)


def _closed_zones(table: Table, flow: Flow) -> set[str]:
    """The zones in which peers may arrive, and which do not let this port in."""
    closed = set()
    for zone, matches, rules in _bindings(table):
        bans = zone in _BAN_ZONES and any(match.key == "saddr" for match in matches)
        if bans or any(flow.test(match) is False for match in matches if match.key == "iifname"):
            continue
        alone = replace(table, chains={**table.chains, "": Chain(drops=True, rules=rules)})
        if "accept" not in verdicts(alone, "", flow):
            closed.add(zone)
    return closed


def _value(flow: Flow) -> str:
    return flow.incoming.replace("*", "+") if flow.incoming else f"{flow.port}/udp"


def _settings(table: Table, flow: Flow) -> list[Setting]:
    """What lets the flow through. Forwarding from one zone to another takes a policy instead."""
    if flow.incoming:
        trusted = _zone_of(table, flow.incoming) == _TRUSTED
        return [] if trusted else [Setting(_TRUSTED, "interface", _value(flow))]
    zones = () if flow.outgoing else sorted(_closed_zones(table, flow))
    return [Setting(zone, "port", _value(flow)) for zone in zones]


def by_hand(table: Table, flows: Sequence[Flow]) -> list[str]:
    """The commands that let these through, both now and after a reboot."""
    changes = [
        f"firewall-cmd $mode {' '.join(s.arguments('add' if s.kind == 'port' else 'change'))}"
        for s in dict.fromkeys(setting for flow in flows for setting in _settings(table, flow))
    ]
    commands = [f"for mode in '' --permanent; do {'; '.join(changes)}; done"] if changes else []
    if ranges := [block for flow in flows for block in flow.destinations]:
        rule = "--add-rich-rule='rule family=ipv4 destination address={} accept'"
        parts = ["--add-ingress-zone=ANY", "--add-egress-zone=ANY", *map(rule.format, ranges)]
        commands += [
            "firewall-cmd --permanent --new-policy=to-mesh",
            f"for part in {' '.join(parts)}",
            'do firewall-cmd --permanent --policy=to-mesh "$part"; done',
            "firewall-cmd --reload",
        ]
    return commands


def is_reloading(tables: Sequence[Table]) -> bool:
    return any(t.name == _RELOAD_TABLE and "filter_input" in t.chains for t in tables)


def _owned(tables: Sequence[Table]) -> Table | None:
    return next((table for table in tables if table.owned and table.name == TABLE), None)


def can_open(table: Table, flow: Flow) -> bool:
    """A policy takes a reload, and an interface that is in a zone was put there on purpose."""
    movable = not flow.incoming or _zone_of(table, flow.incoming) is None
    return table.name == TABLE and not flow.outgoing and movable


def _missing(table: Table, flows: Sequence[Flow]) -> set[Setting]:
    return {
        setting
        for flow in flows
        if can_open(table, flow)
        and not (
            flow.incoming and verdicts(table, f"filter_{flow.hook.upper()}", flow) == {"accept"}
        )
        for setting in _settings(table, flow)
    }


def _stale(flows: Sequence[Flow]) -> set[Setting]:
    return {setting for setting in _added() if setting.value not in map(_value, flows)}


def differences(tables: Sequence[Table], flows: Sequence[Flow]) -> list[str]:
    if (table := _owned(tables)) is None:
        return []
    return [
        *(f"{setting} is missing" for setting in sorted(_missing(table, flows))),
        *(f"{setting} is no longer needed" for setting in sorted(_stale(flows))),
    ]


async def _withdraw(table: Table, setting: Setting) -> None:
    """Unless it is gone already, or the host's owner has since saved it as their own."""
    if setting.kind == "interface":
        present = _zone_of(table, setting.value.replace("+", "*")) == setting.zone
    else:
        present = f"filter_IN_{setting.zone}" in table.chains
    if present:
        try:
            await programs.run("firewall-cmd", "--permanent", *setting.arguments("query"))
        except HostError:  # The query fails if the setting was not saved.
            await programs.run("firewall-cmd", *setting.arguments("remove"))


async def let_through(tables: Sequence[Table], flows: Sequence[Flow]) -> None:
    """Add what these flows need, and withdraw what was added for any others."""
    table = _owned(tables)
    for setting in sorted(_missing(table, flows)) if table else ():
        _record(_added() | {setting})
        await programs.run("firewall-cmd", *setting.arguments("add"))
    for setting in sorted(_stale(flows)):
        if table:
            await _withdraw(table, setting)
        _record(_added() - {setting})
