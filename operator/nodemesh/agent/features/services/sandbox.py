"""What an instance runs in: its network namespace, and the command line that confines it."""

import re
import shlex
import shutil
from ipaddress import IPv4Network
from pathlib import Path

from nodemesh.agent.linux import daemons, links, programs
from nodemesh.agent.linux.links import Route, Topology
from nodemesh.agent.linux.programs import HostError
from nodemesh.protocol.mesh import Assignment
from nodemesh.protocol.programs import Program
from nodemesh.protocol.services import Workload, service_user

# Names both an instance's namespace and the host's end of its veth pair. "nm-" is NetworkManager's.
PREFIX = "nmi-"
VETHS = f"{PREFIX}*"
_VETH_ALIAS = f"{links.ALIAS} instance"
IDENTITY_FOLDER = "/run/nodemesh"
_NAMESPACES = Path("/run/netns")
# Laid over /etc. A mount on the file itself would end when the host replaces that file.
_RESOLVER = daemons.RUN_FOLDER / "etc/resolv.conf"

# It stays as process 1, to reap orphans and so that the program can be signalled as any other.
_CONFINE = f"""
set -e
mount -t tmpfs -o size=256m,nosuid,nodev,mode=1777 tmpfs /tmp
mount -t overlay -o ro,lowerdir={_RESOLVER.parent}:/etc overlay /etc
mount --bind -o ro "$1" {IDENTITY_FOLDER}
shift
"$@"
exit
"""


def existing(topology: Topology) -> set[str]:
    veths = (link.name for link in topology.links.values() if link.alias == _VETH_ALIAS)
    names = {*veths, *(path.name for path in _NAMESPACES.glob(PREFIX + "[0-9a-f]" * 10))}
    return {name.removeprefix(PREFIX) for name in names}


def refuse_lookalikes(topology: Topology) -> None:
    """The firewall would take them for instances, and drop what comes in by them."""
    for name in topology.links:
        if name.startswith(PREFIX) and not re.fullmatch(f"{PREFIX}[0-9a-f]{{10}}", name):
            raise HostError(f"the interface {name} is named like an instance's; rename it")


def has_namespace(key: str) -> bool:
    return (_NAMESPACES / (PREFIX + key)).exists()


def intact(key: str, wanted: Assignment, topology: Topology) -> bool:
    link, me = topology.links.get(PREFIX + key), wanted.me
    route = Route(IPv4Network(wanted.contained[key].address), PREFIX + key, str(me.address))
    return (
        link is not None
        and link.up
        and f"{me.workload_gateway}/32" in link.addresses
        and route in topology.routes
        and has_namespace(key)
    )


async def build(key: str, wanted: Assignment, topology: Topology) -> None:
    """Make the network, or repair it while the program keeps running."""
    name, address, me = PREFIX + key, wanted.contained[key].address, wanted.me
    tunnel = topology.links.get(wanted.mesh.network.interface)
    mtu = tunnel.mtu if tunnel else 1280
    await links.change(
        [
            *([f"link delete dev {name}"] if name in topology.links else []),
            *([] if has_namespace(key) else [f"netns add {name}"]),
            f"link add {name} mtu {mtu} type veth peer eth0 mtu {mtu} netns {name}",
            f'link set dev {name} alias "{_VETH_ALIAS}" up',
            f"address add {me.workload_gateway}/32 dev {name}",
            f"route replace {address}/32 dev {name} src {me.address}",
        ]
    )
    inside = [
        "link set lo up",
        f"address add {address}/32 dev eth0",
        "link set eth0 up",
        f"route add default via {me.workload_gateway} dev eth0 onlink",
    ]
    enter, batch = ("nsenter", f"--net={_NAMESPACES / name}"), "\n".join([*inside, ""])
    await programs.run(*enter, programs.locate("ip"), "-batch", "-", stdin=batch.encode())
    low_ports = "echo 0 > /proc/sys/net/ipv4/ip_unprivileged_port_start"
    await programs.run(*enter, "sh", "-c", low_ports)


async def delete(key: str, topology: Topology) -> None:
    name = PREFIX + key
    veth = [f"link delete dev {name}"] if name in topology.links else []
    await links.change(veth + ([f"netns delete {name}"] if has_namespace(key) else []))


def launch(
    key: str, workload: Workload, program: Program, wanted: Assignment, identity: Path
) -> tuple[list[str], bytes]:
    """Return a command line and its input. No root process sees the user's settings."""
    mesh = wanted.mesh
    resolver = f"nameserver {wanted.me.address}\nsearch svc.{mesh.domain} nodes.{mesh.domain}\n"
    daemons.private_folder(_RESOLVER.parent).chmod(0o755)
    if not _RESOLVER.exists() or _RESOLVER.read_text() != resolver:
        _RESOLVER.write_text(resolver)  # In place, so that running instances follow.
    environment = {
        "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
        "HOME": "/tmp",
        "NODEMESH_SERVICE": workload.service,
        "NODEMESH_INSTANCE": key,
        "NODEMESH_NODE": wanted.node,
        "NODEMESH_ADDRESS": str(wanted.contained[key].address),
        "NODEMESH_IDENTITY": IDENTITY_FOLDER,
        **program.environment,
    }
    exports = (f"export {name}={shlex.quote(value)}\n" for name, value in environment.items())
    script = f"cd /tmp\n{''.join(exports)}exec {shlex.join(program.command)} </dev/null\n"
    command = [
        *(programs.locate("nsenter"), f"--net={_NAMESPACES / (PREFIX + key)}"),
        *(programs.locate("unshare"), "--mount", "--propagation=slave", "--ipc", "--pid"),
        *("--fork", "--kill-child", "--mount-proc", "/bin/sh", "-c", _CONFINE, "sh", str(identity)),
        *daemons.unprivileged(service_user(workload.service)),
        *("/bin/sh", "-s"),
    ]
    return command, script.encode()


def remove_resolver() -> None:
    shutil.rmtree(_RESOLVER.parent, ignore_errors=True)
