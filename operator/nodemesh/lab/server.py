"""A bare server: a minimal Debian that boots systemd, and has nothing of nodemesh on it."""

import contextlib
import shlex
import uuid
from collections.abc import Sequence

import psutil

from nodemesh.agent.install.systemd import UNIT
from nodemesh.errors import NodemeshError
from nodemesh.lab import processes, server_image
from nodemesh.lab.cgroups import Cgroups
from nodemesh.lab.host import Host, Uplink
from nodemesh.lab.site import LAN_PREFIX_6, Site

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# These capabilities would let it change the machine's kernel, clock or devices. systemd-nspawn also
# makes /sys and /proc/sys read-only, except for the server's own network settings.
_DROPPED = ("sys_module", "sys_time", "sys_rawio", "sys_pacct", "syslog", "mknod", "audit_control")

# Every boot gets a new network namespace, as a real one starts with no links and no rules.
# systemd-nspawn exits with 133 when the server asks for a reboot.
_BOOT_LOOP = """
set -e
mount -t tmpfs tmpfs /run
mount -t cgroup2 cgroup2 /sys/fs/cgroup
status=133
while [ $status = 133 ]; do
    find /sys/fs/cgroup -mindepth 1 -type d -delete
    ip netns add server
    echo {plug} | ip -batch -
    status=0
    {nspawn} >> {console} || status=$?
    ip link delete {cable}
    ip netns delete server
done
"""


class Server(Host):
    """Its `init` is the loop around systemd-nspawn, and its log is the journal of every boot."""

    def __init__(self, site: Site, name: str, debian: int = server_image.NEWEST) -> None:
        """`debian` is the release that `create` installs."""
        super().__init__(site, name)
        self.root = self.disk / "root"
        self.etc = self.root / "etc/nodemesh"
        self.state = self.root / "var/lib/nodemesh"
        self._debian = debian
        self._cgroups = Cgroups(site.folder, name)

    def create(self, uplink: Uplink | None = None) -> None:
        server_image.install(self._debian, lambda _: None)
        super().create(uplink)

    def _fill_disk(self) -> None:
        self.root.mkdir()
        archive = server_image.archive(self._debian)
        processes.run(
            ["tar", "--extract", "--numeric-owner", "-f", str(archive), "-C", str(self.root)]
        )
        files = {
            "etc/hostname": self.name,
            "etc/hosts": f"127.0.0.1 localhost\n127.0.1.1 {self.name}",
            "etc/machine-id": uuid.uuid4().hex,
            "etc/systemd/network/eth0.network": self._network_file(),
            "etc/tmpfiles.d/tun.conf": "z /dev/net/tun 0666",
            "etc/systemd/journald.conf": "[Journal]\nForwardToConsole=yes\nReadKMsg=no\nAudit=",
        }
        for name, text in files.items():
            (self.root / name).write_text(f"{text}\n")
        systemctl = ["chroot", str(self.root), "systemctl", "--root=/"]
        processes.run([*systemctl, "enable", "systemd-networkd"])
        processes.run([*systemctl, "mask", "console-getty"])

    def _network_file(self) -> str:
        lines = ["[Match]", "Name=eth0", "[Network]", "IPv6AcceptRA=no"]
        if self.uplink.ipv4:
            lines += [f"Address={self.address}/24", f"Gateway={self.router}"]
        if self.uplink.ipv6:
            lines += [f"Address={LAN_PREFIX_6}:{self.number}/64", f"Gateway={LAN_PREFIX_6}:1"]
        lines.append(f"LinkLocalAddressing={'ipv6' if self.uplink.ipv6 else 'no'}")
        return "\n".join(lines)

    def power_on(self) -> None:
        self._cgroups.create()
        nspawn = [
            *("env", "SYSTEMD_NSPAWN_UNIFIED_HIERARCHY=1", *server_image.nspawn()),
            *("--boot", f"--directory={self.root}", f"--machine={self.name}", "--quiet"),
            *("--register=no", "--keep-unit", "--settings=no", "--link-journal=no"),
            *("--resolv-conf=off", "--timezone=off", "--console=read-only", "--setenv=TERM=dumb"),
            *("--private-network", "--network-namespace-path=/run/netns/server"),
            *(f"--drop-capability=CAP_{capability.upper()}" for capability in _DROPPED),
            "systemd.show_status=no",
        ]
        script = _BOOT_LOOP.format(
            plug=shlex.quote("\n".join(self._plug_in("server"))),
            nspawn=shlex.join(nspawn),
            console=shlex.quote(str(self.agent.log)),
            cable=self.cable,
        )
        unshare = ["unshare", "--mount", "--uts", "--ipc", "--pid", "--fork", "--mount-proc"]
        enter = [*self._site.init.enter("net", "pid"), *self._cgroups.enter()]
        self.init.start([*enter, *unshare, "sh", "-c", script], forks=2)
        self.wait_for_boot()

    def wait_for_boot(self) -> None:
        """Wait until systemd has started everything, and the network is up."""
        booted = ("running", "degraded")
        self.init.wait_until(lambda: self._systemctl("is-system-running") in booted)
        processes.run(self.command(["systemctl", "start", "network-online.target"]))

    def _systemctl(self, *arguments: str) -> str:
        """What systemctl prints, which is nothing while systemd is not running."""
        with contextlib.suppress(NodemeshError):
            return processes.attempt(self.command(["systemctl", *arguments])).stdout.strip()
        return ""

    def reboot(self) -> None:
        self.power_off()
        self.power_on()

    def start_agent(self, allow: object = ()) -> None:
        """Switch the server on if it is off, and start the agent's service if it has one."""
        if self.init.pid is None:
            self.reboot()
        elif self._has_agent():
            processes.run(self.command(["systemctl", "start", UNIT]))

    def stop_agent(self) -> None:
        if self._has_agent():
            processes.run(self.command(["systemctl", "stop", UNIT]))

    def _has_agent(self) -> bool:
        return self._systemctl("show", "--value", "--property=LoadState", UNIT) == "loaded"

    def give_token(self, token: str) -> None:
        self.etc.mkdir(mode=0o700, exist_ok=True)
        super().give_token(token)

    def command(self, command: Sequence[str]) -> list[str]:
        # No system call filter covers this command, so it may not load a kernel either.
        dropped = ",".join(f"-{capability}" for capability in (*_DROPPED, "sys_boot"))
        namespaces = ("--net", "--mount", "--uts", "--ipc", "--pid", "--cgroup", "--root", "--wd")
        return [
            *("setpriv", f"--bounding-set={dropped}", "--"),
            *("nsenter", f"--target={self._systemd_pid()}", *namespaces, "--no-fork", "--"),
            # A shutdown pauses every process for a moment. As the parent, nsenter would then stop
            # itself for good, and the server could not end. The shell just waits.
            *("/bin/sh", "-c", '"$@"; exit', "sh"),
            *("/usr/bin/env", f"PATH={_PATH}", "HOME=/root", *command),
        ]

    def _systemd_pid(self) -> int:
        if (loop := self.init.pid) is None:
            raise NodemeshError(f"{self.name} is off; run `nodemesh lab start {self.name}`")
        with contextlib.suppress(psutil.NoSuchProcess):
            for nspawn in psutil.Process(loop).children():
                for child in nspawn.children():
                    if child.name() == "systemd":
                        return child.pid
        raise NodemeshError(f"{self.name} is rebooting; try again in a moment")
