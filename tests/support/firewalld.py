"""Debian 13's firewalld on one lab host, in a root of its own with a private D-Bus."""

from pathlib import Path

from nodemesh.lab import tools
from tests.support.project import run
from tests.support.waiting import eventually

FILES = tools.folder() / "firewalld"

ROOT = "/run/firewalld-root"
# The bus starts no service, and firewalld finds no modprobe, so nothing outside the host changes.
_INSTALL = f"""
overlay() {{
    layers=$(mktemp -d /run/layers.XXXXXX)
    mkdir $layers/upper $layers/work
    mount -t overlay overlay -o "lowerdir=$1,upperdir=$layers/upper,workdir=$layers/work" $2
}}
overlay /usr/sbin /usr/sbin
printf '#!/bin/sh\\nexec chroot {ROOT} /usr/bin/firewall-cmd "$@"\\n' > /usr/sbin/firewall-cmd
chmod +x /usr/sbin/firewall-cmd

mkdir {ROOT}
overlay "$1" {ROOT}
cd {ROOT}
mount -t proc -o ro proc proc
cp -a /dev/null /dev/urandom dev
cp usr/share/base-passwd/passwd.master etc/passwd
mkdir run/dbus
cat > etc/bus.conf <<END
<busconfig>
  <type>system</type>
  <listen>unix:path=/run/dbus/system_bus_socket</listen>
  <policy context="default">
    <allow own="*"/> <allow send_destination="*"/> <allow receive_sender="*"/>
  </policy>
</busconfig>
END
chroot . dbus-daemon --config-file=/etc/bus.conf --fork
"""


def fetch(repository):
    packages = ["base-files", "base-passwd", "dbus-daemon", "firewalld", "nftables"]
    with tools.staging(FILES) as root:
        for package in repository.fetch(packages):
            run("cp", "--archive", "--link", "--force", f"{package.root}/.", root)


def install(machine):
    assert FILES.exists(), "run `make setup-dev`"
    for kind in ("mnt", "net", "pid"):
        link = Path("/proc/self/ns", kind)
        assert machine.run("readlink", link).stdout.strip() != str(link.readlink())
    machine.run("sh", "-ec", _INSTALL, "sh", FILES)


def install_nft(machine):
    """Give the host Debian 13's nft beside its own, and return the folder that holds it."""
    (loader,) = FILES.glob("usr/lib/*-linux-gnu/ld-linux*")
    script = f'#!/bin/sh\nexec {loader} --library-path {loader.parent} {FILES}/usr/sbin/nft "$@"\n'
    machine.run("install", "-D", "/dev/stdin", "/run/newer/nft", stdin=script)
    return "/run/newer"


def start(machine):
    daemon = ["/usr/sbin/firewalld", "--nofork", "--nopid"]
    process = machine.spawn("unshare", "--cgroup", "chroot", ROOT, *daemon)
    eventually(lambda: machine.run("firewall-cmd", "--state", check=False).returncode == 0)
    return process


def settings(machine):
    """The accept rules, sorted, and the saved configuration."""
    listing = machine.run("nft", "list table inet firewalld", check=False).stdout
    accepting = sorted(line for line in listing.splitlines() if line.endswith("accept"))
    return accepting, machine.sh(f"grep -r '' {ROOT}/etc/firewalld | sort")
