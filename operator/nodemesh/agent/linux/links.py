"""The host's network interfaces and routes, through `ip`."""

import asyncio
from dataclasses import dataclass
from ipaddress import IPv4Network
from typing import Any, Self

from nodemesh.agent.linux import kernel, programs

# Marks our interfaces, so that they are found after a crash and no other is ever deleted.
ALIAS = "nodemesh"


@dataclass(frozen=True)
class Interface:
    name: str
    kind: str | None
    alias: str | None
    up: bool
    mtu: int
    addresses: frozenset[str]  # IPv4, with prefix length.

    @classmethod
    def read(cls, link: dict[str, Any]) -> Self:
        addresses = (a for a in link.get("addr_info", []) if a.get("family") == "inet")
        return cls(
            name=link["ifname"],
            kind=link.get("linkinfo", {}).get("info_kind"),
            alias=link.get("ifalias"),
            up="UP" in link["flags"],
            mtu=link["mtu"],
            addresses=frozenset(f"{a['local']}/{a['prefixlen']}" for a in addresses),
        )


@dataclass(frozen=True)
class Route:
    destination: IPv4Network
    device: str | None
    source: str | None
    mtu: int | None = None

    @classmethod
    def read(cls, route: dict[str, Any]) -> Self:
        destination = "0.0.0.0/0" if route["dst"] == "default" else route["dst"]
        mtu = next((metric["mtu"] for metric in route.get("metrics", []) if "mtu" in metric), None)
        return cls(IPv4Network(destination), route.get("dev"), route.get("prefsrc"), mtu)


@dataclass(frozen=True)
class Topology:
    links: dict[str, Interface]
    routes: list[Route]

    def uplink_mtu(self) -> int | None:
        devices = {route.device for route in self.routes if route.destination.prefixlen == 0}
        return min((self.links[name].mtu for name in self.links.keys() & devices), default=None)


async def _read() -> Topology:
    links, routes = await asyncio.gather(
        programs.run_json("ip", "-details", "address", "show"),
        programs.run_json("ip", "-4", "route", "show"),
    )
    return Topology(
        {link["ifname"]: Interface.read(link) for link in links}, [*map(Route.read, routes)]
    )


read_topology = kernel.CachedRead(_read, kernel.NetworkGeneration())


async def change(commands: list[str]) -> None:
    if commands:
        await programs.run("ip", "-batch", "-", stdin="\n".join([*commands, ""]).encode())
