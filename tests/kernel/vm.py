"""Runs the tests marked `kernel` in QEMU, on Debian's kernel and so on its WireGuard.

The VM has no network device, and sees this machine's files read-only. The kernel is unpacked
into build/, not installed. Arguments are passed on to pytest.
"""

import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from nodemesh.lab import processes, tools
from tests.support.install import say

ROOT = Path(__file__).parents[2]
KERNEL = ROOT / "build/kernel"
DEBIAN = {"qemu-system-x86_64": "qemu-system-x86", "depmod": "kmod", "cpio": "cpio"}
BOOT_MODULES = ["virtio_pci", "9pnet_virtio", "9p", "overlay"]
SLOWDOWN = 10
PATIENCE = 2 * 3600


def output(*command, **options):
    command = [tools.path(command[0]), *map(str, command[1:])]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, **options).stdout


def unpack_kernel():
    """Return its release."""
    if not (KERNEL / "complete").exists():
        described = output("apt-cache", "depends", "linux-image-amd64", text=True)
        package = described.partition("Depends:")[2].split()[0]
        say(f"Unpacking {package}")
        shutil.rmtree(KERNEL, ignore_errors=True)
        (KERNEL / "usr/lib").mkdir(parents=True)
        (KERNEL / "lib").symlink_to("usr/lib")  # Newer packages have only /usr/lib.
        tools.unpack([package, "busybox-static"], KERNEL)
        (modules,) = (KERNEL / "lib/modules").iterdir()
        output("depmod", "--basedir", KERNEL, modules.name)
        (KERNEL / "complete").write_text(modules.name)
    return (KERNEL / "complete").read_text()


def job(arguments):
    variables = processes.environment(
        NODEMESH_TEST_SLOWDOWN=str(SLOWDOWN),
        NODEMESH_TEST_TUNNEL="wireguard",
        NODEMESH_TOOLS_DIR=str(tools.folder()),
    )
    pytest = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-m", "kernel"]
    pytest += [
        "--verbose",
        "--color=no",
        "--tb=short",
        f"--timeout={300 * SLOWDOWN}",
        *(arguments or ["tests/e2e"]),
    ]
    return f"""
export {shlex.join(f"{name}={value}" for name, value in variables.items())}
mkdir -p /lib/modules
mount --bind {shlex.quote(str(KERNEL / "lib/modules"))} /lib/modules
cd {shlex.quote(str(ROOT))}
echo vm > /proc/sys/kernel/hostname
ip link set lo up
export TMPDIR=$(mktemp -d)
mount -t tmpfs tmpfs $TMPDIR  # The root is an overlay, which cannot hold the layers of an image.
while sleep 10; do cp -u $TMPDIR/nodemesh-lab-*/logs/*.log /run/outbox 2>/dev/null; done &
modprobe wireguard && {shlex.join(pytest)}
echo $? > /run/outbox/status
/run/busybox poweroff -f
"""


def initramfs(folder, release, arguments):
    for part in ("bin", "modules"):
        (folder / part).mkdir(parents=True)
    shutil.copy(next(KERNEL.glob("**/bin/busybox")), folder / "bin")
    shutil.copy(Path(__file__).with_name("init"), folder)
    (folder / "job").write_text(job(arguments))
    query = ["modprobe", "--dirname", KERNEL, "--set-version", release, "--show-depends", "--all"]
    steps = map(str.split, output(*query, *BOOT_MODULES, text=True).splitlines())
    in_order = dict.fromkeys(Path(step[1]) for step in steps if step[0] == "insmod")
    for number, module in enumerate(in_order):
        shutil.copy(module, folder / "modules" / f"{number:02}-{module.name}")
    names = "\n".join(str(path.relative_to(folder)) for path in sorted(folder.rglob("*")))
    return output("cpio", "--quiet", "--create", "--format=newc", input=names.encode(), cwd=folder)


def main(arguments):
    tools.install(say, DEBIAN)
    release = unpack_kernel()
    with tempfile.TemporaryDirectory() as scratch:
        image, outbox = Path(scratch, "initramfs"), KERNEL / "logs"
        image.write_bytes(initramfs(Path(scratch, "tree"), release, arguments))
        shutil.rmtree(outbox, ignore_errors=True)
        outbox.mkdir()
        say(f"Booting Linux {release} under software emulation; the lab logs to {outbox}")
        share = "local,security_model=none,multidevs=remap"
        qemu = [
            *("qemu-system-x86_64", "-accel", "tcg", "-smp", "2", "-m", "4G", "-no-reboot"),
            *("-nodefaults", "-nic", "none", "-display", "none", "-serial", "stdio"),
            *("-kernel", KERNEL / f"boot/vmlinuz-{release}", "-initrd", image),
            *("-append", "console=ttyS0 quiet loglevel=3 panic=-1 mitigations=off"),
            *("-virtfs", f"{share},mount_tag=machine,path=/,readonly=on"),
            *("-virtfs", f"{share},mount_tag=outbox,path={outbox}"),
        ]
        subprocess.run(qemu, stdin=subprocess.DEVNULL, check=True, timeout=PATIENCE)
        if not (outbox / "status").exists():
            sys.exit("the VM stopped before the tests had ended")
        sys.exit(int((outbox / "status").read_text()))


if __name__ == "__main__":
    main(sys.argv[1:])
