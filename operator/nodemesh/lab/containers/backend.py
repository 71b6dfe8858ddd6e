"""The network behind the hosts' router, which holds the registry and the Kubernetes node."""

from collections.abc import Mapping

from nodemesh.lab.host import Host, Uplink
from nodemesh.lab.site import BACKEND, BACKEND_ROUTER


class BackendHost(Host):
    """A host with a fixed address that runs containers, and no agent."""

    def create_at(self, address: str, files: Mapping[str, str]) -> None:
        """Make its disk, with these files in /etc/nodemesh. The first one makes the network."""
        if BACKEND_ROUTER not in self._site.run("ip", "address"):
            segment = self.segment_name(BACKEND)
            self._site.ip(
                f"link add {segment} address 02:00:00:00:00:02 up type bridge",
                f"address add {BACKEND_ROUTER}/24 dev {segment}",
            )
            self._site.run("sh", "-c", "echo 1 > /proc/sys/net/ipv4/ip_forward")
        self._create_disk(int(address.rpartition(".")[2]), Uplink(nat=BACKEND))
        for name, text in files.items():
            (self.etc / name).parent.mkdir(exist_ok=True)
            (self.etc / name).write_text(text)

    @property
    def runs_containers(self) -> bool:
        return True
