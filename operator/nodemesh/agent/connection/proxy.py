"""The HTTP proxy through which this host reaches the gateway.

The variables are read as curl reads them, since the line that joins a host runs both programs.
aiohttp's own reading needs a scheme in the proxy's address, and knows no CIDRs in NO_PROXY.
"""

import base64
import contextlib
import os
import re
import string
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from ipaddress import ip_address, ip_network
from pathlib import Path
from urllib.parse import quote, unquote_to_bytes

from yarl import URL

from nodemesh.agent.linux import versioned_files
from nodemesh.errors import NodemeshError
from nodemesh.protocol.codec import Value

FILE = Path("/etc/nodemesh/proxy.json")
FORMAT_VERSION = 1
_CURL_DEFAULT_PORT = 1080
_ADDRESS_VARIABLES = ("https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY")
_EXCEPTION_VARIABLES = ("no_proxy", "NO_PROXY")
_LOOPBACK = ("localhost", "127.0.0.0/8", "::1")
# People leave characters such as @, / and # in a password unescaped, so the last @ ends it.
_ADDRESS = re.compile(
    r"(?:(?P<scheme>[a-z][a-z0-9]*)://)?(?:(?P<credentials>.*)@)?"
    r"(?:(?P<host>[\w.-]+)|\[(?P<ipv6>[0-9a-f:.]+)\])(?::(?P<port>\d{1,5}))?/*",
    re.IGNORECASE | re.ASCII,
)
_WITH_PORT = re.compile(r"(\[.*\]|[^:]*):(\d+)")
_FORM = "write HTTPS_PROXY as http://[USER:PASSWORD@]HOST:PORT"


class UnusableProxyError(NodemeshError):
    """Its message never repeats the address, any part of which may be a password."""


@dataclass(frozen=True)
class Proxy:
    url: URL  # It holds no credentials, so it may be shown.
    headers: Mapping[str, str] = field(repr=False)

    def __str__(self) -> str:
        return f"the proxy {self.url.host_subcomponent}:{self.url.port}"


class ProxySettings(Value):
    version: int
    address: str = ""
    exceptions: str = ""

    def proxy_for(self, gateway: URL) -> Proxy | None:
        entries = (*_LOOPBACK, *re.findall(r"[^\s,;]+", self.exceptions.lower()))
        if not self.address or any(_covers(entry, gateway) for entry in entries):
            return None
        return _parse(self.address)


def settings(environment: Mapping[str, str] = os.environ, file: Path = FILE) -> ProxySettings:
    """What the environment names, or else what was kept. An empty variable means no proxy."""
    loss = "run `nodemesh agent install` again with HTTPS_PROXY set"
    kept = versioned_files.salvage(file, ProxySettings, FORMAT_VERSION, loss)
    return from_environment(environment, kept)


def from_environment(
    environment: Mapping[str, str], kept: ProxySettings | None = None
) -> ProxySettings:
    kept = kept or ProxySettings(FORMAT_VERSION)
    return ProxySettings(
        FORMAT_VERSION,
        _first(environment, _ADDRESS_VARIABLES, kept.address),
        _first(environment, _EXCEPTION_VARIABLES, kept.exceptions),
    )


def keep(chosen: ProxySettings, file: Path = FILE) -> None:
    """Store them for the service, which does not inherit the installer's environment."""
    if chosen.address:
        file.parent.mkdir(mode=0o700, exist_ok=True)
        versioned_files.write(file, chosen)
    else:
        file.unlink(missing_ok=True)


def _first(environment: Mapping[str, str], names: tuple[str, ...], default: str) -> str:
    """Files of variables often leave quotes or a carriage return in a value."""
    values = [environment[n].strip(string.whitespace + "\"'") for n in names if n in environment]
    value = next(filter(None, values), "") if values else default
    return quote(os.fsencode(value), safe=string.printable)  # A password may be in any encoding.


def _parse(address: str) -> Proxy:
    malformed = UnusableProxyError(f"the proxy's address is malformed; {_FORM}")
    if (parts := _ADDRESS.fullmatch(address)) is None:
        raise malformed
    if (scheme := (parts["scheme"] or "http").lower()) != "http":
        raise UnusableProxyError(f"the agent cannot use a proxy by {scheme}://; {_FORM}")
    try:
        host = parts["host"] or str(ip_address(parts["ipv6"]))
        host.encode("idna")  # The resolver would raise this error for an empty or long label.
        url = URL.build(scheme="http", host=host).with_port(
            int(parts["port"] or _CURL_DEFAULT_PORT)
        )
    except ValueError:
        raise malformed from None
    if not parts["credentials"]:
        return Proxy(url, {})
    user, _, password = parts["credentials"].partition(":")
    basic = base64.b64encode(unquote_to_bytes(f"{user}:{password}")).decode()
    return Proxy(url, {"Proxy-Authorization": f"Basic {basic}"})


def _covers(entry: str, gateway: URL) -> bool:
    """Whether this entry of NO_PROXY names the gateway. No name is resolved to find out."""
    entry, host = entry.removeprefix("https://").rstrip("/"), (gateway.raw_host or "").rstrip(".")
    if with_port := _WITH_PORT.fullmatch(entry):
        entry, port = with_port.groups()
        if port != str(gateway.port):
            return False
    entry = entry.replace("[", "").replace("]", "")
    try:
        address = ip_address(host)
    except ValueError:
        domain = entry.removeprefix("*.").strip(".")
        return fnmatchcase(host, domain) or fnmatchcase(host, f"*.{domain}")
    with contextlib.suppress(ValueError):
        return address in ip_network(entry, strict=False)
    return fnmatchcase(host, entry)
