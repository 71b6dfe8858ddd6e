"""What a lab host needs to run containers: the engines and their settings.

The engines' packages are only unpacked, and laid over /usr on such a host. Installed, they would
start services on the machine.
"""

from pathlib import Path

from nodemesh.errors import NodemeshError, one_line
from nodemesh.lab import cgroups, tools

REGISTRY = "registry.lab.test"

_PACKAGES = [
    "busybox-static",
    "conmon",
    "containerd",
    "containernetworking-plugins",
    "crun",
    "docker-registry",
    "golang-github-containers-common",
    "iptables",
    "netavark",
    "podman",
    "runc",
]

# Arguments: the unpacked files, the registry's address. Its authority comes on standard input.
_SETUP = """
mount -t overlay overlay -o "lowerdir=$1/usr:/usr" /usr
# The engines write here. /var/lib is an overlay, which cannot hold the layers of another.
for place in lib/containerd lib/containers lib/kubelet cache log; do
    mkdir -p /run/.lab/disk/containers/$place
    mount --mkdir --bind /run/.lab/disk/containers/$place /var/$place
done

echo "$2 {registry}" >> /etc/hosts
rm -rf /etc/containers
mkdir -p /etc/containers/certs.d/{registry}
cd /etc/containers
cat > certs.d/{registry}/ca.crt
echo '{{"default": [{{"type": "insecureAcceptAnything"}}]}}' > policy.json
cat > storage.conf <<END
[storage]
driver = "overlay"
graphroot = "/var/lib/containers/storage"
runroot = "/run/containers/storage"
END
cat > containers.conf <<END
[containers]
log_driver = "k8s-file"
default_ulimits = ["nofile=1024:$(ulimit -Hn)", "nproc=4096:4096"]
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
image_copy_tmp_dir = "storage"
runtime = "crun"
[network]
network_backend = "netavark"
END
"""


def files() -> Path:
    return tools.folder() / "containers"


def check_machine() -> None:
    """It needs root."""
    if not cgroups.writable():
        cause = "its cgroups are missing or read-only"
    elif (tried := tools.attempt(["unshare", "--user", "true"])).returncode:
        cause = f"it has no user namespaces ({one_line(tried.stderr, 200)})"
    else:
        return
    raise NodemeshError(
        f"this machine cannot run containers, since {cause}; leave out --registry and --kubelet"
    )


def install(progress: tools.Progress) -> None:
    if files().exists():
        return
    progress("Unpacking Debian's Podman, containerd and registry")
    with tools.staging(files()) as root:
        tools.unpack(_PACKAGES, root)
        tools.install_libraries(_PACKAGES)
        for family in ("iptables", "ip6tables"):  # The package's scripts would make these links.
            for verb in ("", "-restore", "-save"):
                (root / f"usr/sbin/{family}{verb}").symlink_to(f"{family}-nft{verb}")


def setup_command(registry_address: str) -> list[str]:
    """The command to run on a host that has just booted."""
    script = _SETUP.format(registry=REGISTRY)
    return ["sh", "-ec", script, "sh", str(files()), registry_address]
