"""Reading the host's other firewalls, and editing our own rules in them, each by its own tool."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from nodemesh.agent.features.firewall import firewalld, foreign_rules, nft
from nodemesh.agent.features.firewall.foreign_rules import MARK, Flow, Table
from nodemesh.agent.features.firewall.nft import Json
from nodemesh.agent.features.firewall.tables import foreign_generation
from nodemesh.agent.linux import kernel, programs
from nodemesh.agent.linux.programs import HostError

_BUILT_IN = {"INPUT", "FORWARD", "OUTPUT"}
_RELOAD_POLLS, _RELOAD_PAUSE = 20, 0.5


async def _saved(family: str, backend: str) -> Table:
    command = f"{Table(family, 'filter').tool}-save"
    saved = await programs.run(f"xtables-{backend}-multi", command, "-t", "filter")
    return foreign_rules.read_iptables(saved.decode(errors="replace"), family, backend)


async def _reread_with_iptables(table: Table) -> Table:
    """nft shows no detail of iptables' matches, and iptables balks at rules that nft wrote."""
    hooked = {name for name, chain in table.chains.items() if chain.hook}
    if table.name == "filter" and table.family != "inet" and hooked and hooked <= _BUILT_IN:
        with contextlib.suppress(HostError):
            saved = await _saved(table.family, "nft")
            return saved if saved.chains else table
    return table


def _has_legacy(family: str) -> bool:
    with contextlib.suppress(OSError):
        loaded = Path(f"/proc/net/{family}_tables_names").read_text().split()
        return "filter" in loaded and programs.installed("xtables-legacy-multi")
    return False


async def _read_nftables() -> list[Table]:
    listing = await programs.run_json("nft", "--stateless", "--terse", "list", "ruleset")
    tables = foreign_rules.read_nftables(listing["nftables"])
    return [await _reread_with_iptables(table) for table in tables]


_nftables = kernel.CachedRead(_read_nftables, foreign_generation)


async def read() -> list[Table]:
    legacy = [await _saved(family, "legacy") for family in ("ip", "ip6") if _has_legacy(family)]
    # In the middle of a reload firewalld blocks everything, so wait for that to end.
    for _ in range(_RELOAD_POLLS):
        if not firewalld.is_reloading(await _nftables()):
            break
        await asyncio.sleep(_RELOAD_PAUSE)
    return [*await _nftables(), *legacy]


def _for_iptables(flow: Flow) -> str:
    if interface := flow.incoming or flow.outgoing:
        return f"{'-i' if flow.incoming else '-o'} {interface.replace('*', '+')}"
    return f"-p udp --dport {flow.port}"


def _for_nft(flow: Flow) -> Json:
    if interface := flow.incoming or flow.outgoing:
        return nft.meta("iifname" if flow.incoming else "oifname", interface)
    return nft.header("udp", "dport", flow.port)


def by_hand(table: Table, flows: Mapping[str, Sequence[Flow]]) -> list[str]:
    """The commands with which the firewall's owner would open each chain, if any are known."""
    pairs = [(chain, flow) for chain in flows for flow in flows[chain]]
    if table.name == firewalld.TABLE:
        return firewalld.by_hand(table, [flow for _, flow in pairs])
    return [] if table.owned else [_command(table, chain, flow) for chain, flow in pairs]


def _command(table: Table, chain: str, flow: Flow) -> str:
    interface = flow.incoming or flow.outgoing
    if table.backend is None:
        key = "iifname" if flow.incoming else "oifname"
        what = f"'{key} \"{interface}\"'" if interface else f"udp dport {flow.port}"
        return f"nft insert rule {table.family} {table.name} {chain} {what} accept"
    if any(name.startswith("ufw") for name in table.chains):
        side = f"{'in' if flow.incoming else 'out'} on {(interface or '').replace('*', '+')}"
        verb = "route allow" if flow.hook == "forward" else "allow"
        return f"ufw {verb} {side if interface else f'{flow.port}/udp'}"
    legacy = "-legacy" if table.backend == "legacy" else ""
    return f"{table.tool}{legacy} -I {chain} {_for_iptables(flow)} -j ACCEPT"


async def replace_ours(table: Table, chain: str, flows: Sequence[Flow], *, first: bool) -> None:
    """In one transaction, make these our only rules in the chain: its first, or its last."""
    old = [rule.handle for rule in table.chains[chain].rules if rule.ours]
    if table.backend:
        lines = [f"-D {words}" for words in old] + [
            f"{'-I' if first else '-A'} {chain} {_for_iptables(flow)} "
            f'-m comment --comment "{MARK}{flow.label}" -j ACCEPT'
            for flow in flows
        ]
        script = "\n".join(["*filter", *lines, "COMMIT", ""]).encode()
        restore = (f"{table.tool}-restore", "--noflush", "--wait=10")
        await programs.run(f"xtables-{table.backend}-multi", *restore, stdin=script)
        return
    place = {"family": table.family, "table": table.name, "chain": chain}
    commands: list[Json] = [{"delete": {"rule": {**place, "handle": handle}}} for handle in old]
    for flow in flows:
        rule = {**place, "comment": MARK + flow.label, "expr": [_for_nft(flow), nft.ACCEPT]}
        commands.append({"insert" if first else "add": {"rule": rule}})
    await nft.transact(commands)
