"""The addresses at which this host may be reached."""

import contextlib
import socket
from ipaddress import ip_address

# Nothing is sent to these documentation addresses: connecting only consults the routes.
_FAR_AWAY = ((socket.AF_INET, "203.0.113.255"), (socket.AF_INET6, "2001:db8:ffff::1"))
_IPV6_ADDR_PREFERENCES, _PREFER_PUBLIC = 72, 2


def uplink_addresses(toward_gateway: str) -> tuple[str, ...]:
    found = [toward_gateway]
    for family, address in _FAR_AWAY:
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            if family is socket.AF_INET6:  # Not a temporary address, which changes daily.
                probe.setsockopt(socket.IPPROTO_IPV6, _IPV6_ADDR_PREFERENCES, _PREFER_PUBLIC)
            probe.connect((address, 9))
            found.append(probe.getsockname()[0])
    addresses = [ip_address(text.partition("%")[0]) for text in found]
    usable = [
        address for address in addresses if not (address.is_link_local or address.is_loopback)
    ]
    return tuple(dict.fromkeys(map(str, usable or addresses[:1])))
