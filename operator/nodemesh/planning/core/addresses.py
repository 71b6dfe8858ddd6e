"""Allocates mesh addresses and workload ranges."""

from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network
from itertools import chain
from typing import TypeVar

from nodemesh.api.cluster import Network
from nodemesh.planning.core.records import Membership
from nodemesh.planning.core.references import Broken

T = TypeVar("T")
WORKLOAD_PREFIX = 24


@dataclass(frozen=True)
class Allocation:
    address: IPv4Address
    workload_cidr: IPv4Network


def _free(candidates: Iterable[T], taken: Container[T], owed: Collection[T]) -> Iterator[T]:
    """Yield the free candidates. Those that a leaving host may still use come last."""
    unused = (candidate for candidate in candidates if candidate not in owed)
    return (candidate for candidate in chain(unused, owed) if candidate not in taken)


def allocate(
    network: Network,
    members: Mapping[str, Membership],
    leaving: Mapping[str, Membership],
    newcomers: Mapping[str, IPv4Address | None],
    quorum: Mapping[str, IPv4Address],
) -> dict[str, Allocation | Broken]:
    """Give each newcomer its addresses, or the reason why it gets none.

    `newcomers` maps names to pinned addresses. Pins go first, so that no other node in the
    batch takes one by chance. `quorum` has the addresses that etcd lists, by node. A node that is
    leaving stays a peer until it is off that list, and so keeps its address and its range.
    """
    cidr, workloads = network.cidr, network.workload_cidr
    taken = {m.address: name for name, m in members.items()}
    owed = {m.address: name for name, m in leaving.items() if _is_host(m.address, cidr)}
    listed = {address for name, address in quorum.items() if name not in newcomers}
    addresses = (a for a in _free(cidr.hosts(), taken, owed) if a not in listed)
    peers = [*members.values(), *(m for name, m in leaving.items() if name in quorum)]
    ranges = _free(
        workloads.subnets(new_prefix=WORKLOAD_PREFIX),
        {m.workload_cidr for m in peers},
        sorted({m.workload_cidr for m in leaving.values() if m.workload_cidr.subnet_of(workloads)}),
    )

    def place(name: str, pin: IPv4Address | None) -> Allocation | Broken:
        if pin is not None and not _is_host(pin, cidr):
            return "spec.address", f"{pin} is not a host address in {cidr}; choose one that is"
        if pin in taken:
            return "spec.address", f"{pin} belongs to {taken[pin]}; choose another"
        if pin in owed:
            remedy = f"if that host is gone, run `nodemesh node forget {owed[pin]}`"
            return "spec.address", f"{pin} is held until {owed[pin]} has left; {remedy}"
        remedy = "remove a Node, or use a larger cluster"
        if (address := pin or next(addresses, None)) is None:
            return "spec.cluster", f"no address is left in {cidr}; {remedy}"
        if (workload_cidr := next(ranges, None)) is None:
            return "spec.cluster", f"no /24 is left in {workloads}; {remedy}"
        taken[address] = name
        return Allocation(address, workload_cidr)

    order = sorted(newcomers, key=lambda name: (newcomers[name] is None, name))
    return {name: place(name, newcomers[name]) for name in order}


def _is_host(address: IPv4Address, cidr: IPv4Network) -> bool:
    return cidr.network_address < address < cidr.broadcast_address
