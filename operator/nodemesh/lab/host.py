"""A lab host: its own network, mounts, name and processes, with the real agent inside."""

import contextlib
import shutil
import signal
import sys
from collections.abc import Sequence

from nodemesh.errors import NodemeshError
from nodemesh.files import write_atomically
from nodemesh.lab import cgroups, processes, site
from nodemesh.lab.cgroups import Cgroups
from nodemesh.lab.containers import engines
from nodemesh.protocol import codec
from nodemesh.protocol.codec import Value

FIRST_NUMBER, LAST_NUMBER = 11, 250
TOKEN_FILE = "/etc/nodemesh/token"
ALLOWED = ("services", "host-deployments")
_NAMESPACES = ("net", "mount", "uts", "pid")
# A v2 cgroup that delegates controllers may hold no process, so the host's run in this child.
OWN_CGROUP = "init"
# The host's cgroup namespace is bind-mounted on this file, which keeps it alive.
CGROUP_NAMESPACE = "/run/.lab/cgroup"

# Overlays keep the host's writes, and our mount points, out of the machine's /etc and /var/lib.
_BOOT = f"""
set -e
mount -t tmpfs tmpfs /run
mount -t sysfs sysfs /sys
mkdir -p /run/.lab/disk
mount --bind "$1" /run/.lab/disk
for place in etc var/lib; do
    layers=/run/.lab/$place
    mkdir -p $layers/upper $layers/work
    mount -t overlay overlay -o lowerdir=/$place,upperdir=$layers/upper,workdir=$layers/work /$place
    mkdir -p /$place/nodemesh
    mount --bind /run/.lab/disk/$place /$place/nodemesh
done
rm -f /etc/resolv.conf /etc/hosts
echo "nameserver {site.ROUTER}" > /etc/resolv.conf
echo "127.0.0.1 localhost $2" > /etc/hosts
echo "$2" > /proc/sys/kernel/hostname
{processes.INIT}
"""

# It runs in a new cgroup namespace.
_MOUNT_CGROUPS = """
while mountpoint --quiet /sys; do umount --lazy /sys; done
mount -t sysfs -o ro sysfs /sys
{mounts}
for top in $(findmnt --noheadings --raw --types cgroup2 --output TARGET); do
    mkdir "$top/{own}"
done
touch {namespace}
mount --bind /proc/self/ns/cgroup {namespace}
mount -t tmpfs tmpfs /dev/shm
"""


class Uplink(Value):
    nat: int | None = None  # The number of the NAT router that it is behind.
    ipv4: bool = True
    ipv6: bool = False


class Host:
    def __init__(self, lab_site: site.Site, name: str) -> None:
        self.name = name
        self.disk = lab_site.folder / "hosts" / name
        self.etc = self.disk / "etc"
        self.state = self.disk / "var/lib"
        self.init = lab_site.process(f"{name}.host")
        self.agent = lab_site.process(name)
        self._site = lab_site
        self._cgroups = Cgroups(lab_site.folder, f"{name}.containers")

    @property
    def number(self) -> int:
        return int((self.disk / "number").read_text())

    @property
    def address(self) -> str:
        nat = self.uplink.nat
        return f"{f'192.168.{nat}' if nat else site.LAN_PREFIX}.{self.number}"

    @property
    def router(self) -> str:
        nat = self.uplink.nat
        return f"192.168.{nat}.1" if nat else site.ROUTER

    @property
    def uplink(self) -> Uplink:
        return codec.decode((self.disk / "uplink.json").read_bytes(), Uplink)

    @property
    def cable(self) -> str:
        """The name of the switch's end of the host's veth pair."""
        return f"port{self.number}"

    @property
    def runs_containers(self) -> bool:
        return self._site.has(site.Feature.REGISTRY)

    def create(self, uplink: Uplink | None = None) -> None:
        taken = {int(file.read_text()) for file in self.disk.parent.glob("*/number")}
        number = next((n for n in range(FIRST_NUMBER, LAST_NUMBER + 1) if n not in taken), None)
        if number is None:
            raise NodemeshError(f"the lab holds at most {len(taken)} hosts")
        self._create_disk(number, uplink or Uplink())
        self.power_on()

    def _create_disk(self, number: int, uplink: Uplink) -> None:
        self.disk.mkdir(parents=True)
        (self.disk / "number").write_text(str(number))
        (self.disk / "uplink.json").write_bytes(codec.encode(uplink))
        self._fill_disk()

    def _fill_disk(self) -> None:
        for folder in (self.etc, self.state):
            folder.mkdir(mode=0o700, parents=True)

    def destroy(self) -> None:
        self.power_off()
        shutil.rmtree(self.disk)

    def power_on(self) -> None:
        unshare = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc"]
        boot = ["sh", "-c", _BOOT, "sh", str(self.disk), self.name]
        self.init.start([*self._site.init.enter("pid"), *unshare, *boot], forks=2)
        self.init.wait_for_init()
        if cgroups.writable():
            self._mount_cgroups()
        if self.runs_containers:
            self._prepare_for_containers()
        uplink = self.uplink
        self._site.ip(*self._plug_in(str(self.init.pid)))
        commands = ["link set lo up", "link set eth0 up"]
        if uplink.ipv4:
            commands += [
                f"address add {self.address}/24 dev eth0",
                f"route add default via {self.router}",
            ]
        if uplink.ipv6:
            commands += [
                f"address add {site.LAN_PREFIX_6}:{self.number}/64 dev eth0 nodad",
                f"route add ::/0 via {site.LAN_PREFIX_6}:1",
            ]
        self._ip(*commands)

    def _mount_cgroups(self) -> None:
        self._cgroups.create(with_limits=True)
        mounts = cgroups.mount_script()
        script = _MOUNT_CGROUPS.format(mounts=mounts, own=OWN_CGROUP, namespace=CGROUP_NAMESPACE)
        processes.run([*self._cgroups.enter(), *self.init.enter(*_NAMESPACES), "sh", "-ec", script])

    def _prepare_for_containers(self) -> None:
        authority = self.disk.with_name(engines.REGISTRY) / "etc/ca.crt"
        setup = engines.setup_command(site.REGISTRY_ADDRESS)
        processes.run(self.command(setup), authority.read_text())

    def _plug_in(self, namespace: str) -> list[str]:
        """The `ip` commands that connect this network namespace to the switch by a veth pair."""
        nat = self.uplink.nat
        switch = self.segment_name(nat) if nat else site.SWITCH
        mac = f"02:00:00:00:01:{self.number:02x}"
        return [
            f"link add {self.cable} type veth peer eth0 address {mac} netns {namespace}",
            f"link set {self.cable} master {switch} up",
        ]

    def narrow(self, mtu: int) -> None:
        """Silently lose larger UDP packets, and all fragments, to and from this host."""
        chains = (
            f"chain {hook} {{ type filter hook {hook} device {self.cable} priority 0; "
            f"ip protocol udp ip length > {mtu} drop; "
            f"ip6 nexthdr udp ip6 length > {mtu - 40} drop; "
            "ip frag-off & 0x3fff != 0 drop; }"
            for hook in ("ingress", "egress")
        )
        table = f"table netdev {self.cable}"
        rules = "\n".join([table, f"delete {table}", f"{table} {{", *chains, "}\n"])
        self._site.run("nft", "-f-", stdin=rules)

    def _ip(self, *commands: str) -> None:
        processes.run(self.command(["ip", "-batch", "-"]), "\n".join(commands) + "\n")

    @staticmethod
    def segment_name(nat: int) -> str:
        return f"lan{nat}"

    def power_off(self) -> None:
        # Delete the link first: the kernel frees a dead namespace's interfaces only later.
        with contextlib.suppress(NodemeshError):
            self._site.run("nft", "delete", "table", "netdev", self.cable)
        with contextlib.suppress(NodemeshError):
            self._site.ip(f"link delete {self.cable}")
        self.init.stop(signal.SIGKILL)
        self._cgroups.remove()

    def reboot(self) -> None:
        self.power_off()
        self.power_on()
        self.start_agent()

    def cut(self) -> None:
        self._site.ip(f"link set {self.cable} down")

    def heal(self) -> None:
        self._site.ip(f"link set {self.cable} up")

    def give_token(self, token: str) -> None:
        write_atomically(self.etc / "token", f"{token}\n".encode())

    def start_agent(self, allow: Sequence[str] = ALLOWED) -> None:
        gateway = site.GATEWAY_URL if self.uplink.ipv4 else site.GATEWAY_URL_6
        agent = [sys.executable, "-m", "nodemesh", "agent", "run"]
        agent += [f"--allow={permission}" for permission in allow]
        self.agent.start(self.command([*agent, "--gateway", gateway, "--token-file", TOKEN_FILE]))

    def stop_agent(self) -> None:
        self.agent.stop()

    def command(self, command: Sequence[str]) -> list[str]:
        if not self._cgroups.created:
            return [*self.init.enter(*_NAMESPACES), *command]
        cgroup = f"cgroup=/proc/{self.init.pid}/root{CGROUP_NAMESPACE}"
        join = self._cgroups.join(OWN_CGROUP)
        return [*join, *self.init.enter(*_NAMESPACES, cgroup), *command]
