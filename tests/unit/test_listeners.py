"""Finding the holder of a port, with real sockets."""

import os
import socket
from ipaddress import IPv4Address

import pytest

from nodemesh.agent.features.services.listeners import of_instance
from nodemesh.listeners import Port

ONE, OTHER = IPv4Address("127.0.0.1"), IPv4Address("127.0.0.2")


@pytest.mark.parametrize("sharing", [socket.SO_REUSEADDR, socket.SO_REUSEPORT])
@pytest.mark.parametrize(("protocol", "other_protocol"), [("tcp", "udp"), ("udp", "tcp")])
def test_a_holder_is_in_the_way_even_if_it_offers_to_share(protocol, other_protocol, sharing):
    kind = socket.SOCK_STREAM if protocol == "tcp" else socket.SOCK_DGRAM
    with socket.socket(type=kind) as holder:
        holder.setsockopt(socket.SOL_SOCKET, sharing, 1)
        holder.bind((str(ONE), 0))
        if protocol == "tcp":
            holder.listen()
        number = holder.getsockname()[1]
        for port in (Port(protocol, number, ONE), Port(protocol, number)):
            assert port.taken()
            assert port.held_by().endswith(f"{os.getpid()}), for {protocol.upper()} on {ONE}")
        assert not Port(protocol, number, OTHER).taken()
        assert "by the kernel" in Port(protocol, number, OTHER).held_by()
        assert f"process {os.getpid()}" not in Port(other_protocol, number, ONE).held_by()


def test_the_closed_connections_of_a_stopped_server_are_not_in_the_way():
    with (
        socket.create_server((str(OTHER), 0)) as server,
        socket.create_connection(server.getsockname()),
    ):
        port = Port("tcp", server.getsockname()[1], OTHER)
        server.accept()[0].close()
    assert not port.taken()


def test_a_process_is_seen_to_listen_only_where_it_does():
    with socket.create_server((str(ONE), 0)) as server:
        port = server.getsockname()[1]
        assert of_instance(os.getpid(), ONE, port) is None
        assert f"have it listen on 0.0.0.0:{port}" in of_instance(os.getpid(), OTHER, port)
