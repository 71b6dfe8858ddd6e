"""The namespaces that hold the whole lab, and the switch that its hosts plug into.

The site's network has no interface that leads out, and ending its PID 1 ends every process in it.
"""

import socket
import sys
from collections.abc import Mapping, Sequence
from enum import StrEnum
from pathlib import Path

from nodemesh.lab import processes
from nodemesh.lab.processes import INIT, Process

SWITCH = "switch"
LAN_PREFIX = "192.0.2"
ROUTER = f"{LAN_PREFIX}.1"
# Not on the hosts' LAN: like a real gateway, it is reached by the default route.
GATEWAY_HOST = "203.0.113.1"
GATEWAY_HOST_6 = "2001:db8:1::1"
LAN_PREFIX_6 = "2001:db8:"
GATEWAY_PORT = 8443
GATEWAY_URL = f"https://{GATEWAY_HOST}:{GATEWAY_PORT}"
GATEWAY_URL_6 = f"https://[{GATEWAY_HOST_6}]:{GATEWAY_PORT}"
API_PORT = 6443
METRICS_PORT = 8080
# The network behind the router. It is addressed like a NAT router's LAN, with an unused number.
BACKEND = 2
BACKEND_ROUTER = f"192.168.{BACKEND}.1"
REGISTRY_ADDRESS = f"192.168.{BACKEND}.3"

_FORWARDED = {
    "api": f"127.0.0.1:{API_PORT}",
    "gateway": f"{GATEWAY_HOST}:{GATEWAY_PORT}",
    "metrics": f"127.0.0.1:{METRICS_PORT}",
}


class Feature(StrEnum):
    """An optional part that `lab up` was asked for. It stays until the lab is taken down."""

    KUBELET = "kubelet"
    REGISTRY = "registry"


class Site:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.init = Process(folder, "site")

    def create(self) -> None:
        self.init.start(["unshare", "--net", "--pid", "--fork", "sh", "-c", INIT])
        self.init.wait_for_init()
        self.ip(
            "link set lo up",
            f"address add {GATEWAY_HOST}/32 dev lo",
            f"link add {SWITCH} address 02:00:00:00:00:01 type bridge",
            f"address add {ROUTER}/24 dev {SWITCH}",
            f"address add {GATEWAY_HOST_6}/128 dev lo",
            f"address add {LAN_PREFIX_6}:1/64 dev {SWITCH} nodad",
            f"link set {SWITCH} up",
        )
        self._forward_ports()

    def has(self, feature: Feature) -> bool:
        return (self.folder / f"with-{feature}").exists()

    def enable(self, feature: Feature) -> None:
        (self.folder / f"with-{feature}").touch()

    def process(self, name: str) -> Process:
        return Process(self.folder, name)

    def start(
        self, name: str, command: Sequence[str], variables: Mapping[str, str] | None = None
    ) -> None:
        self.process(name).start([*self.init.enter("net", "pid"), *command], variables=variables)

    def run(self, *command: str, stdin: str = "") -> str:
        return processes.run([*self.init.enter("net"), *command], stdin)

    def ip(self, *commands: str) -> None:
        self.run("ip", "-batch", "-", stdin="\n".join(commands) + "\n")

    def forwarded(self, name: str) -> str:
        """The loopback HOST:PORT at which the machine reaches `api`, `gateway` or `metrics`."""
        return (self.folder / f"{name}.address").read_text()

    def _forward_ports(self) -> None:
        listeners = {name: socket.create_server(("127.0.0.1", 0)) for name in _FORWARDED}
        routes = [f"{listener.fileno()}:{_FORWARDED[name]}" for name, listener in listeners.items()]
        self.process("forward").start(
            [*self.init.enter("net", "pid"), sys.executable, "-m", "nodemesh.lab.forward", *routes],
            descriptors=[listener.fileno() for listener in listeners.values()],
        )
        for name, listener in listeners.items():
            with listener:
                address = f"127.0.0.1:{listener.getsockname()[1]}"
            (self.folder / f"{name}.address").write_text(address)
