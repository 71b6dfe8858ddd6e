"""The published ports that this host uses itself, and that are therefore left to it."""

from collections.abc import Container
from ipaddress import IPv4Address, IPv6Address

from nodemesh import listeners
from nodemesh.protocol.access import PortKey
from nodemesh.protocol.mesh import Assignment

_LOCALHOST = IPv4Address("127.0.0.1")


def _competes(address: IPv4Address | IPv6Address) -> bool:
    """Only IPv4 is published, and of the loopback addresses not systemd-resolved's 127.0.0.53."""
    if isinstance(address, IPv6Address):
        return address.is_unspecified
    return address == _LOCALHOST or not address.is_loopback


def of_external_services(wanted: Assignment, among: Container[PortKey]) -> dict[PortKey, str]:
    """These count even while nothing listens, or another instance would answer the health check."""
    workloads = wanted.mesh.private.workloads
    return {
        (port.protocol, port.port): f"it is a port of {workloads[key].service} on this host"
        for key, instance in wanted.instances.items()
        for port in instance.ports
        if key not in wanted.contained and (port.protocol, port.port) in among
    }


def find(wanted: Assignment) -> frozenset[PortKey]:
    listening = {
        (protocol, port)
        for protocol in {protocol for protocol, _ in wanted.published}
        for address, port in listeners.listening(protocol)
        if (protocol, port) in wanted.published and _competes(address)
    }
    return frozenset(listening | of_external_services(wanted, wanted.published).keys())
