"""A program of the host, which crun confines and conmon watches. It sees the host's files."""

import contextlib
import json
import logging
import os
import signal
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from nodemesh.agent.linux import programs
from nodemesh.agent.linux.programs import HostError
from nodemesh.agent.workloads import launch
from nodemesh.agent.workloads.engines import amend
from nodemesh.agent.workloads.isolation import cgroups, names, namespaces
from nodemesh.agent.workloads.launch import Launch, bind_mount
from nodemesh.agent.workloads.records import Pid
from nodemesh.agent.workloads.storage.mounts import Bind
from nodemesh.protocol.services import service_user, user_id

log = logging.getLogger(__name__)

_ETC, _PROC, _TMP = Path("/etc"), Path("/proc"), Path("/tmp")
_ENVIRONMENT = {
    "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "HOME": str(_TMP),
}
# An unprivileged program may make these calls, which no service needs and many exploits do.
_DENIED_CALLS = {
    "add_key": None,
    "keyctl": None,
    "request_key": None,
    "bpf": "BPF",
    "perf_event_open": "PERFMON",
    "userfaultfd": "SYS_PTRACE",
}
_SECCOMP_ARCHITECTURES = {
    "x86_64": ["SCMP_ARCH_X86_64", "SCMP_ARCH_X86", "SCMP_ARCH_X32"],
    "aarch64": ["SCMP_ARCH_AARCH64", "SCMP_ARCH_ARM"],
}
_ENOSYS = 38  # Programs take it for an older kernel, and do without.


def runtime_id(name: str) -> str:
    return f"nodemesh-{name}"


def owner(service: str) -> tuple[int, int]:
    number = user_id(service_user(service))
    return number, number


def _copy_folder(original: Path, copy: Path) -> None:
    """Make an empty folder that lets in the same users."""
    copy.mkdir(exist_ok=True)
    copy.chmod(0o755)
    if original.is_dir():
        facts = original.stat()
        os.chown(copy, facts.st_uid, facts.st_gid)
        copy.chmod(stat.S_IMODE(facts.st_mode))


def _make_mount_point(root: Path, base: Path, path: Path, source: Path) -> None:
    """Make `path`, which lies under `base`, in `root`, which stands for `base`."""
    inside = path.relative_to(base)
    for folder in reversed(inside.parents):
        _copy_folder(base / folder, root / folder)
    if source.is_dir():
        (root / inside).mkdir(exist_ok=True)
    else:
        (root / inside).touch()


def _mirror(folder: Path, root: Path, missing: Sequence[Path]) -> Iterator[dict[str, Any]]:
    """Mount each entry of the host's folder in `root`, and not the folder as a whole.

    That leaves room for the mount points that are `missing`, which are so never made on the host.
    """
    _copy_folder(folder, root / folder.relative_to("/"))
    for entry in sorted(folder.iterdir()):
        with contextlib.suppress(OSError):  # It has just gone, or is a file system that broke.
            if entry.is_symlink():
                (root / entry.relative_to("/")).symlink_to(entry.readlink())
            elif entry.is_dir() and any(entry in path.parents for path in missing):
                yield from _mirror(entry, root, missing)
            elif entry not in (_ETC, _PROC, _TMP) and entry.exists():
                yield bind_mount(entry, str(entry))


def _write_accounts(etc: Path, service: str) -> None:
    name, (user, group) = service_user(service), owner(service)
    entries = {
        "passwd": f"{name}:x:{user}:{group}:nodemesh:{_TMP}:/bin/sh\n",
        "group": f"{name}:x:{group}:\n",
    }
    for file, entry in entries.items():
        (etc / file).write_bytes(entry.encode() + (_ETC / file).read_bytes())
        (etc / file).chmod(0o644)


def _file_systems(start: Launch, binds: Sequence[Bind]) -> list[dict[str, Any]]:
    root, etc = start.folder / "root", start.folder / "etc"
    _copy_folder(_ETC, etc)
    _write_accounts(etc, start.workload.service)
    sources = {Path(bind.path): bind.source for bind in binds}
    missing = {
        path: source
        for path, source in sources.items()
        if not (path.exists() or path.is_relative_to(_TMP) or sources.keys() & set(path.parents))
    }
    outside_etc = [path for path in missing if not path.is_relative_to(_ETC)]
    mirrored = list(_mirror(Path("/"), root, outside_etc))
    for path, source in missing.items():
        place, base = (root, Path("/")) if path in outside_etc else (etc, _ETC)
        _make_mount_point(place, base, path, source)

    def mount(path: Path, kind: str, *options: str) -> dict[str, Any]:
        return {"destination": str(path), "type": kind, "source": kind, "options": options}

    # A mount on a file in /etc would end when the host replaces that file.
    layers = f"lowerdir={etc}:{names.RESOLVER.parent}:{_ETC}"
    return [
        *mirrored,
        mount(_PROC, "proc", "nosuid", "nodev", "noexec"),
        mount(_TMP, "tmpfs", "size=256m", "nosuid", "nodev", "mode=1777"),
        mount(_ETC, "overlay", "ro", layers),
    ]


def _seccomp(capabilities: Sequence[str]) -> dict[str, Any]:
    denied = [call for call, needed in _DENIED_CALLS.items() if needed not in capabilities]
    return {
        "defaultAction": "SCMP_ACT_ALLOW",
        "architectures": _SECCOMP_ARCHITECTURES.get(os.uname().machine, []),
        # Without this flag, kernels before 5.16 slow the program down against side channels.
        "flags": ["SECCOMP_FILTER_FLAG_SPEC_ALLOW"],
        "syscalls": [{"names": denied, "action": "SCMP_ACT_ERRNO", "errnoRet": _ENOSYS}],
    }


def _check_working_folder(folder: str, binds: Sequence[Bind]) -> None:
    """crun would make it, on the host."""
    own = (str(_TMP), *(bind.path for bind in binds))
    if not (Path(folder).is_dir() or any(map(Path(folder).is_relative_to, own))):
        raise HostError(f"the host has no folder {folder}; make it there, or correct workingDir")


def prepare(start: Launch, binds: Sequence[Bind], cgroup: str | None) -> list[str]:
    """Write the OCI bundle, and return the command line that creates the process."""
    program, service = start.program, start.workload.service
    binds = [bind._replace(path=os.path.realpath(bind.path)) for bind in binds]
    if not (identity := launch.identity_of(start.context, service)).is_dir():
        _copy_folder(identity, identity := start.folder / "identity")
    binds.append(Bind(identity, launch.IDENTITY_FOLDER, read_only=True))
    working_folder = program.working_folder or str(_TMP)
    _check_working_folder(working_folder, binds)
    user, group = owner(service)
    sets = ("bounding", "effective", "permitted", "inheritable", "ambient")
    capabilities = tuple(f"CAP_{name}" for name in program.capabilities)
    network = str(namespaces.network(start.key))
    config = {
        "ociVersion": "1.0.2",
        "root": {"path": str(start.folder / "root"), "readonly": True},
        "process": {
            "user": {"uid": user, "gid": group, "umask": 0o022},
            "args": list(program.command),
            "env": [f"{k}={v}" for k, v in (_ENVIRONMENT | {"PWD": working_folder}).items()],
            "cwd": working_folder,
            "capabilities": dict.fromkeys(sets, capabilities),
            "noNewPrivileges": True,
        },
        "mounts": _file_systems(start, binds),
        "linux": {
            "namespaces": [
                {"type": "network", "path": network},
                *({"type": kind} for kind in ("mount", "ipc", "pid")),
            ],
            "rootfsPropagation": "rslave",
            "seccomp": _seccomp(program.capabilities),
        },
    }
    amend.amend(config, start.additions(binds, cgroup))
    (start.folder / "config.json").write_text(json.dumps(config))
    identifier, folder = runtime_id(start.name), start.folder
    return [
        *cgroups.stand_in(),
        *(programs.locate("conmon"), "--api-version=1", "--sync", "--log-path=passthrough:"),
        *(f"--cid={identifier}", f"--cuuid={identifier}", f"--name={identifier}"),
        *(f"--runtime={programs.locate('crun')}", f"--bundle={folder}", "--full-attach"),
        *(() if cgroup else ("--runtime-arg=--cgroup-manager=disabled",)),
        *(f"--container-pidfile={folder / launch.INIT_PID}", f"--persist-dir={folder}"),
        *(f"--exit-dir={folder}", "--log-level=error"),
        "--no-new-keyring",  # A host that is itself a container may not make one.
    ]


async def begin(name: str, init: Pid) -> None:
    """Let the process that was created run, unless the agent's last run has done so."""
    try:
        await programs.run(*cgroups.stand_in(), "crun", "start", runtime_id(name))
    except HostError as error:
        if (launch.RUNTIME_STATE / runtime_id(name) / "exec.fifo").exists():
            log.error("%s was created, and does not start: %s", name, error)
            init.send(signal.SIGKILL)


async def collect(name: str) -> int | None:
    """Remove what is left of it. Return its exit status."""
    folder, status = launch.run_folder(name), None
    with contextlib.suppress(OSError, ValueError):
        status = int((folder / runtime_id(name)).read_text())
    with contextlib.suppress(HostError):  # It may never have been created.
        await programs.run(*cgroups.stand_in(), "crun", "delete", "--force", runtime_id(name))
    return status
