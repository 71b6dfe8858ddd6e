"""A command's end of a stream to a host: asking for a ticket, and dialling the gateway."""

import contextlib
import os
import secrets
from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import TYPE_CHECKING

import aiohttp
from yarl import URL

from nodemesh.agent.connection import proxy
from nodemesh.agent.connection.route import Connector, Route
from nodemesh.cli import join_line
from nodemesh.errors import NodemeshError, one_line
from nodemesh.pki import tls
from nodemesh.protocol import messages, streams
from nodemesh.protocol.codec import Value
from nodemesh.protocol.streams import Directions
from nodemesh.streams import Stream

if TYPE_CHECKING:
    from nodemesh.api.stream import StreamAction
    from nodemesh.kube.client import Api


@contextlib.asynccontextmanager
async def open_stream(
    api: "Api", action: "StreamAction", service: str, arguments: Value, gateway: str | None
) -> AsyncIterator[Stream]:
    """Leaving the block before `Stream.outcome` has returned cancels the work on the host."""
    from nodemesh.kube import requests

    chosen = gateway and join_line.gateway_url(gateway)
    secret = secrets.token_hex(32)
    hashed = streams.hash_secret(secret)
    directions = await requests.ask_for_stream(api, action, service, arguments, hashed)
    url = URL(chosen or directions.url)
    route = Route(url, proxy.from_environment(os.environ))
    async with aiohttp.ClientSession(
        url,
        connector=Connector(route, tls.client_context(directions.authority)),
        timeout=aiohttp.ClientTimeout(total=15, sock_connect=5),
    ) as http:
        try:
            socket = await http.ws_connect(
                streams.USER_PATH,
                headers={"Authorization": f"Bearer {directions.ticket}:{secret}"},
                server_hostname=directions.server_name,
                heartbeat=messages.HEARTBEAT_SECONDS + 2,
                max_msg_size=streams.MAX_FRAME,
                timeout=aiohttp.ClientWSTimeout(ws_close=1),
            )
        except (aiohttp.ClientError, OSError) as error:
            raise NodemeshError(_explain(error, url, directions)) from None
        async with socket, Stream.over(socket) as stream:
            yield stream


def _explain(error: Exception, url: URL, directions: Directions) -> str:
    match error:
        case aiohttp.WSServerHandshakeError(status=HTTPStatus.FORBIDDEN):
            return (
                "the gateway refused the ticket, which has expired or is from an operator that "
                "no longer leads; run the command again"
            )
        case aiohttp.ClientConnectorCertificateError():
            cause = "what answers there is not this operator's gateway"
        case _:
            cause = one_line(str(getattr(error, "os_error", error)), 300) or "no answer"
    forward = f"kubectl port-forward -n {directions.operator_namespace} service/nodemesh-gateway"
    return (
        f"cannot reach the gateway at {url} from this machine ({cause}); name another address "
        f"with --gateway, or run `{forward} 8443:gateway` and pass "
        "--gateway https://localhost:8443"
    )
