"""Anyone can dial the gateway. A caller that vanishes or babbles leaves no trace in its log."""

import contextlib
import socket
import ssl

import pytest

from nodemesh.protocol import messages
from tests.support.waiting import eventually, throughout

UPGRADE = (
    f"GET {messages.CONNECT_PATH} HTTP/1.1\r\nHost: gateway\r\nConnection: Upgrade\r\n"
    "Upgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
    "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
)
ENROLL = f"POST {messages.ENROLL_PATH} HTTP/1.1\r\nHost: gateway\r\n"


def dial(agent):
    url = agent.gateway.url
    plain = socket.create_connection((url.host, url.port), timeout=30)
    return agent.credentials.identity.tls.wrap_socket(plain, server_hostname=url.host)


def assert_still_served(team, agent):
    """This also gives the operator the time to log, which the fixtures then check."""
    agent.connect()
    team.add_cluster()
    team.add_node(agent.name)
    team.wait_active(1)


@pytest.mark.parametrize(
    "said", [UPGRADE, ENROLL + "Content-Length: 100\r\n\r\n{"], ids=["upgrade", "half a body"]
)
def test_a_caller_hangs_up_before_the_answer(team, said):
    agent = team.agent("a")
    with dial(agent) as line:
        # The request and the farewell arrive in one packet.
        line.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)
        line.sendall(said.encode())
        line.setblocking(False)
        with contextlib.suppress(ssl.SSLWantReadError):
            line.unwrap()
        line.shutdown(socket.SHUT_WR)
        assert_still_served(team, agent)


def test_an_agent_hangs_up_while_its_rival_is_being_asked(team):
    (first,) = team.simulated_mesh("a")
    first.answering.clear()
    second = team.stranger("a")
    second.credentials = first.credentials
    second.connect()
    eventually(lambda: first.commands(messages.Ping))
    second.disconnect()
    throughout(lambda: first.socket, 5)  # Past the gateway's patience with the first.
    assert first.connections == 1


@pytest.mark.parametrize(
    "said",
    [
        "GET / HTTP/1.1\r\nno colon\r\n\r\n",
        ENROLL + "Content-Encoding: gzip\r\nContent-Length: 5\r\n\r\nplain",
        ENROLL + "Transfer-Encoding: chunked\r\n\r\nnot a size\r\n",
    ],
    ids=["header", "encoding", "chunk"],
)
def test_broken_http_is_refused(team, said):
    agent = team.agent("a")
    with dial(agent) as line:
        line.sendall(said.encode())
        assert line.recv(100).split()[1].startswith(b"4")
    assert_still_served(team, agent)
