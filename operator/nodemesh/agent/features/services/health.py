"""One health check of one instance."""

import asyncio
import os
from http import HTTPStatus
from ipaddress import IPv4Address

import aiohttp
from yarl import URL

from nodemesh.errors import one_line
from nodemesh.protocol.services import Check


async def probe(check: Check, address: IPv4Address, source: IPv4Address) -> str | None:
    """Return what is wrong, or None if the instance is healthy."""
    if check.port is None:
        return None
    local = (str(source), 0)
    try:
        async with asyncio.timeout(check.timeout):
            if check.path is None:
                _, writer = await asyncio.open_connection(
                    str(address), check.port, local_addr=local
                )
                writer.close()
                return None
            url = URL(f"http://{address}:{check.port}{check.path}", encoded=True)
            async with (
                aiohttp.ClientSession(connector=aiohttp.TCPConnector(local_addr=local)) as http,
                http.get(url, allow_redirects=False) as response,
            ):
                await response.content.readany()
                healthy = HTTPStatus.OK <= response.status < HTTPStatus.BAD_REQUEST
                return None if healthy else f"GET {check.path} answered {response.status}"
    except TimeoutError:
        return f"port {check.port} did not answer within {check.timeout:g} s"
    except (OSError, aiohttp.ClientError) as error:
        number = getattr(error, "errno", None)
        return f"port {check.port}: {os.strerror(number) if number else one_line(str(error), 100)}"
