"""Caddy, as ingress and as the mTLS proxy: two processes, each reconfigured in place."""

import asyncio
import contextlib
import shutil
from abc import abstractmethod
from http import HTTPStatus
from ipaddress import IPv4Address

import aiohttp
import msgspec

from nodemesh import mergepatch
from nodemesh.agent.core.subsystem import AgentContext, Observation, Subsystem
from nodemesh.agent.features.firewall import step as firewall
from nodemesh.agent.features.proxy import caddy_config
from nodemesh.agent.features.proxy.caddy_config import Json
from nodemesh.agent.linux import daemons, ports, versions
from nodemesh.agent.linux.daemons import Daemon
from nodemesh.agent.linux.programs import HostError
from nodemesh.errors import one_line
from nodemesh.files import write_atomically
from nodemesh.listeners import Port
from nodemesh.protocol import steps
from nodemesh.protocol.mesh import Assignment
from nodemesh.protocol.services import PROXY_USER, user_id

_TIMEOUT = 20
_STAMP = "1"
_FIRST_REQUEST = 0.4


def _without_keys(config: Json) -> Json:
    """A renewed certificate changes only this part, and is no drift."""
    return mergepatch.apply(config, {"apps": {"tls": {"certificates": {"load_pem": None}}}})


def _listeners(config: Json) -> dict[int, str]:
    """The host part of each address that it listens on, by port."""
    servers = config.get("apps", {}).get("http", {}).get("servers", {})
    places = (p.rpartition(":") for server in servers.values() for p in server.get("listen") or ())
    return {int(port): host for host, _, port in places if port.isdecimal()}


class _Caddy(Subsystem):
    needs = (steps.WIREGUARD, steps.CERTIFICATES)
    grants_access = True
    remedy = ports.MOVE_IT

    def __init__(self, context: AgentContext) -> None:
        self._state = context.folder
        self._engines = context.engines
        self._ports = context.ports
        self._daemon = Daemon(self.name, context.repair_requested.set)
        self._home = daemons.RUN_FOLDER / self.name
        self._storage = context.folder / self.name
        self._base = {
            "admin": {"listen": f"unix/{self._home}/admin.sock", "config": {"persist": False}},
            "logging": {"logs": {"default": {"level": "WARN"}}},
            "storage": {"module": "file_system", "root": str(self._storage)},
        }

    @abstractmethod
    def _needed(self, wanted: Assignment) -> bool: ...

    @abstractmethod
    def _apps(self, wanted: Assignment) -> Json: ...

    async def observe(self, wanted: Assignment) -> Observation:
        if not self._needed(wanted):
            return Observation(["Caddy is still running"] if self._daemon.running else [])
        if not self._daemon.running:
            return Observation(["Caddy is not running"])
        try:
            live = await self._configuration()
        except HostError as error:
            return Observation([str(error)])
        config = {**self._base, "apps": self._apps(wanted)}
        if _without_keys(live) != _without_keys(config):
            return Observation(["Caddy has another configuration"])
        return Observation([], upkeep=live != config)

    async def apply(self, wanted: Assignment) -> None:
        if not self._needed(wanted):
            await self._stop()
            return
        try:
            own = _listeners(await self._configuration())
        except HostError:
            own = {}
            await self._start()
        config = {**self._base, "apps": self._apps(wanted)}
        new = [
            Port("tcp", number, IPv4Address(host) if host else None)
            for number, host in _listeners(config).items()
            if number not in own
        ]
        await self._ports.require_free(*new, remedy=self.remedy)
        self._prepare(wanted)
        # Caddy's old server hangs up on a connection that it took but has no request from.
        async with firewall.pausing(own) if own else contextlib.nullcontext():
            await asyncio.sleep(_FIRST_REQUEST if own else 0)
            await self._call("POST", "/load", config)

    async def remove(self) -> str:
        await self._stop()
        shutil.rmtree(self._storage, ignore_errors=True)
        return f"no Caddy runs for {self.name}"

    def _prepare(self, wanted: Assignment) -> None:
        """Write the files that the configuration names."""

    async def _start(self) -> None:
        await self._engines.provide("caddy")
        user = daemons.unprivileged(PROXY_USER, "net_bind_service")
        command = [*user, await versions.locate("caddy"), "run", "--config", "-"]
        for folder in (self._home, self._storage):
            daemons.private_folder(folder, PROXY_USER)
        base = msgspec.json.encode(self._base)
        await self._daemon.start(command, _STAMP, base, {"HOME": str(self._home)})
        await self._daemon.until(self._configuration)

    async def _stop(self) -> None:
        await self._daemon.remove()
        shutil.rmtree(self._home, ignore_errors=True)

    async def _configuration(self) -> Json:
        config: Json = msgspec.json.decode(await self._call("GET", "/config/")) or {}
        return config

    async def _call(self, method: str, path: str, body: Json | None = None) -> bytes:
        connector = aiohttp.UnixConnector(str(self._home / "admin.sock"))
        try:
            async with (
                aiohttp.ClientSession(
                    connector=connector, timeout=aiohttp.ClientTimeout(_TIMEOUT)
                ) as http,
                http.request(method, f"http://127.0.0.1{path}", json=body) as response,
            ):
                answer = await response.read()
        except (aiohttp.ClientError, OSError) as error:
            raise HostError(f"Caddy does not answer: {str(error) or 'timed out'}") from None
        if response.status != HTTPStatus.OK:
            raise HostError(f"Caddy refused: {one_line(answer.decode(errors='replace'), 400)}")
        return answer


class MtlsProxy(_Caddy):
    name = steps.MTLS

    def _needed(self, wanted: Assignment) -> bool:
        return bool(wanted.protected)

    def _apps(self, wanted: Assignment) -> Json:
        return caddy_config.mtls(wanted, self._state)


class Ingress(_Caddy):
    name = steps.INGRESS
    remedy = "stop that program, give it another port, or make another node the ingress"

    def _needed(self, wanted: Assignment) -> bool:
        return wanted.me.ingress

    def _apps(self, wanted: Assignment) -> Json:
        return caddy_config.ingress(wanted, self._state, self._home / self._bundle_name(wanted))

    def _bundle_name(self, wanted: Assignment) -> str:
        return f"acme-{daemons.digest_of(wanted.mesh.acme)}.crt"

    def _prepare(self, wanted: Assignment) -> None:
        if wanted.mesh.acme and (bundle := wanted.mesh.acme.authority):
            path = self._home / self._bundle_name(wanted)
            write_atomically(path, bundle.encode(), owner=user_id(PROXY_USER))
