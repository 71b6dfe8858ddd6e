"""What a lab host needs to run containers: the engines, their settings, and cgroups.

The engines' packages are only unpacked, and laid over /usr on such a host. Installed, they would
start services on the machine.
"""

from pathlib import Path

from nodemesh.lab import cgroups, tools

REGISTRY = "registry.lab.test"
# A v2 cgroup that delegates controllers may hold no process, so the host's run in this child.
OWN_CGROUP = "init"
# The host's cgroup namespace is bind-mounted on this file, which keeps it alive.
CGROUP_NAMESPACE = "/run/.lab/cgroup"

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
while mountpoint --quiet /sys; do umount --lazy /sys; done
mount -t sysfs -o ro sysfs /sys
{mount_cgroups}
for top in $(findmnt --noheadings --raw --types cgroup2 --output TARGET); do
    mkdir "$top/{own_cgroup}"
done
touch {namespace}
mount --bind /proc/self/ns/cgroup {namespace}
mount -t tmpfs tmpfs /dev/shm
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
    """The command to run, in a new cgroup namespace, on a host that has just booted."""
    script = _SETUP.format(
        mount_cgroups=cgroups.mount_script(),
        own_cgroup=OWN_CGROUP,
        namespace=CGROUP_NAMESPACE,
        registry=REGISTRY,
    )
    return ["sh", "-ec", script, "sh", str(files()), registry_address]
