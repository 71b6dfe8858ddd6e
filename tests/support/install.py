"""Installs the programs that only the tests need."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from nodemesh.lab import tools
from nodemesh.lab.containers import engines
from nodemesh.release.bundle import MACHINES, NATIVE
from tests.support import databases, firewalld, firewalls, python313

DEBIAN = {"git": "git", "openssl": "openssl", "pebble": "pebble", "systemd-analyze": "systemd"}
DEBIAN |= {"dnsmasq": "dnsmasq-base", "tinyproxy": "tinyproxy-bin"}  # Neither has a service.
CONDA = {"helm": "kubernetes-helm=4", "shellcheck": "shellcheck", "tilt": "tilt", "uv": "uv"}
CONDA |= {"actionlint": "actionlint"}
OLD_CADDY = tools.folder() / "old-caddy"
(_FOREIGN,) = (machine for name, machine in MACHINES.items() if name != NATIVE)
EMULATOR = tools.folder() / f"qemu-{_FOREIGN}"


def say(step):
    print(f"==> {step}", flush=True)


def _unpack_program(package, name, target):
    say(f"Unpacking Debian's {name}")
    with tempfile.TemporaryDirectory() as files:
        tools.unpack([package], Path(files))
        shutil.copy(Path(files, "usr/bin", name), target)


def _promtool_package():
    """conda-forge's prometheus lacks it. Newer Debian releases give it a package of its own."""
    known = subprocess.check_output(["apt-cache", "pkgnames", "promtool"], text=True).split()
    return "promtool" if "promtool" in known else "prometheus"


def _unpack_from_debian_13(repository):
    if not EMULATOR.exists():
        # Installing it would change how the whole machine runs foreign programs.
        (qemu,) = (p for p in repository.fetch(["qemu-user"]) if p.name == "qemu-user")
        shutil.copy(qemu.root / "usr/bin" / EMULATOR.name, EMULATOR)
    if not firewalld.FILES.exists():
        firewalld.fetch(repository)


if __name__ == "__main__":
    tools.install(say, tools.DEBIAN | DEBIAN, tools.CONDA | CONDA)
    engines.install(say)
    if not OLD_CADDY.exists():
        _unpack_program("caddy", "caddy", OLD_CADDY)
    if not (tools.folder() / "bin/promtool").exists():
        _unpack_program(_promtool_package(), "promtool", tools.folder() / "bin")
    if not (tools.folder() / "bin/prometheus").exists():
        _unpack_program("prometheus", "prometheus", tools.folder() / "bin")
    if not (firewalls.FILES / "usr/sbin/ufw").exists():
        say("Unpacking iptables and ufw")
        tools.unpack(firewalls.PACKAGES, firewalls.FILES)
    if not (EMULATOR.exists() and firewalld.FILES.exists()):
        say(f"Unpacking Debian 13's {EMULATOR.name} and firewalld")
        with tools.bundle_repository() as repository:
            _unpack_from_debian_13(repository)
    if not python313.is_current():
        say("Installing Python 3.13, and nodemesh's dependencies for it")
        python313.install()
    if not databases.FILES.exists():
        say("Unpacking PostgreSQL and Redis")
        databases.unpack()
