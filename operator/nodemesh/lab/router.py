"""A router on the hosts' LAN that runs BIRD, and accepts a BGP session from any of them."""

from nodemesh.lab import processes
from nodemesh.lab.host import Host
from nodemesh.lab.site import LAN_PREFIX, Site

NAME = "router"
ADDRESS = f"{LAN_PREFIX}.254"
ASN = 64513
# It also has this address, which stands for a client behind it.
CLIENT = "198.51.100.1"

_CONFIG = """
log stderr all;
router id {address};
protocol device {{}}
protocol kernel {{ ipv4 {{ export where source = RTS_BGP; }}; }}
protocol static {{ ipv4; route 198.51.100.0/24 unreachable; }}
protocol bgp speakers {{
  local {address} as {asn}; neighbor range {lan}.0/24 external;
  ipv4 {{ import all; export all; }};
}}
"""


class Router(Host):
    def __init__(self, site: Site, asn: int = ASN) -> None:
        super().__init__(site, NAME)
        self._asn = asn

    def power_on(self) -> None:
        super().power_on()
        config = _CONFIG.format(address=ADDRESS, asn=self._asn, lan=LAN_PREFIX)
        (self.etc / "bird.conf").write_text(config)
        self._ip(f"address add {ADDRESS}/24 dev eth0", f"address add {CLIENT}/32 dev lo")
        processes.run(self.command(["mkdir", "/run/bird"]))
        self.start_agent()

    def start_agent(self, allow: object = ()) -> None:
        """In place of an agent, start BIRD."""
        self.agent.start(self.command(["bird", "-f", "-c", "/etc/nodemesh/bird.conf"]))
