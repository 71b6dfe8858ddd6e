"""What a workload has mounted: kept volumes, files of ConfigMaps and Secrets, and host paths."""

import os
import shutil
import subprocess
from collections.abc import Set
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from nodemesh.agent.linux import daemons, programs
from nodemesh.agent.linux.programs import HostError
from nodemesh.agent.workloads import records
from nodemesh.agent.workloads.storage import kept, provisioning
from nodemesh.agent.workloads.storage.kept import Volume
from nodemesh.protocol.programs import Mount, Program
from nodemesh.protocol.services import CONTAINER_IDS, Workload
from nodemesh.protocol.steps import Permission

# The kernel's and nodemesh's own. /dev may hold a mount, such as a larger /dev/shm.
_RESERVED = ("/proc", "/sys", "/run/nodemesh")


class Bind(NamedTuple):
    source: Path
    path: str
    read_only: bool


def obstacle(
    name: str, workload: Workload, program: Program, folder: Path, allowed: Set[Permission]
) -> str | None:
    """Why the workload of this name cannot have its mounts now. It is quick, and makes none."""
    try:
        _check_paths(program.mounts)
        for mount in program.mounts:
            if mount.host_path:
                _host_path(mount, folder, allowed)
            elif mount.kept:
                volume = Volume(folder, workload.service, mount.name)
                with volume.locked(shared=True):
                    _check_volume(name, workload, volume)
    except (HostError, OSError) as error:
        return str(error)
    return None


def needs_image(workload: Workload, program: Program, folder: Path) -> bool:
    """Whether `prepare` would make a volume, which starts with what the image has at its path."""
    volumes = (Volume(folder, workload.service, m.name) for m in program.mounts if m.kept)
    return program.image is not None and any(map(provisioning.is_new, volumes))


def prepare(
    name: str,
    workload: Workload,
    program: Program,
    folder: Path,
    owner: tuple[int, int],
    allowed: Set[Permission],
    image_root: Path | None = None,
) -> list[Bind]:
    """Return what to mount, in order. Its volumes are in use from now until `release`.

    `owner` is the host's view of the program's user. A large volume may take long to change owner.
    """
    release(name)
    _check_paths(program.mounts)
    binds = []
    try:
        for mount in sorted(program.mounts, key=lambda mount: PurePosixPath(mount.path).parts):
            if mount.host_path:
                source = _host_path(mount, folder, allowed)
                _check_access(mount, source, owner)
            elif mount.files is not None:
                source = _write_files(name, mount, program.mounts, owner)
            else:
                volume = Volume(folder, workload.service, mount.name)
                _take(name, workload, mount, volume, owner, image_root)
                source = volume.path
            binds.append(Bind(source, mount.path, mount.read_only or mount.files is not None))
    except (HostError, OSError) as error:
        release(name)
        if isinstance(error, OSError):
            raise HostError(f"the volume {mount.name} cannot be prepared: {error}") from None
        raise
    return binds


def release(name: str) -> None:
    """None of its processes is left, so its files go and its kept volumes are free."""
    for place in (_files_of(name), kept.claims_of(name)):
        shutil.rmtree(place, ignore_errors=True)


def holders() -> set[str]:
    """The names that were prepared, and not released."""
    return {*kept.claimants(), *(path.name for path in _files_of().glob("*"))}


def unmount_files() -> None:
    """Undo what `_allow_scripts` did."""
    if _files_of().resolve() in kept.mount_points():
        kept.run("umount", "--lazy", _files_of())


def _files_of(name: str = "") -> Path:
    return daemons.RUN_FOLDER / "volumes/files" / name


def _allow_scripts() -> None:
    """Most hosts mount /run with noexec, which a mount in a user namespace cannot lift."""
    files = daemons.private_folder(_files_of())
    if os.statvfs(files).f_flag & os.ST_NOEXEC:
        if files.resolve() not in kept.mount_points():
            kept.run("mount", "--bind", files, files)
        kept.run("mount", "-o", "remount,bind,exec,nosuid,nodev", files)


def _check_paths(mounts: tuple[Mount, ...]) -> None:
    seen: dict[PurePosixPath, Mount] = {}
    for mount in mounts:
        path = PurePosixPath(mount.path)
        if mount.path in ("/", "/dev") or any(map(path.is_relative_to, _RESERVED)):
            raise HostError(
                f"the volume {mount.name} cannot be mounted at {path}, which the system needs; "
                "choose another mountPath"
            )
        if (other := seen.setdefault(path, mount)) is not mount:
            raise HostError(f"the volumes {other.name} and {mount.name} are both at {path}")
    for path, mount in seen.items():
        for outer in (seen[parent] for parent in path.parents if parent in seen):
            first = path.relative_to(outer.path).parts[0]
            hides = first in (outer.files or ()) and (first != path.name or _is_folder(mount))
            if hides or not _is_folder(outer):
                raise HostError(
                    f"the volume {mount.name} at {path} needs a folder where the volume "
                    f"{outer.name} has a file; choose another mountPath"
                )


def _is_folder(mount: Mount) -> bool:
    if mount.host_path:
        return Path(mount.host_path).is_dir() or not Path(mount.host_path).exists()
    return not mount.single_file


def _check_volume(name: str, workload: Workload, volume: Volume) -> None:
    if problem := volume.problem(expected=volume.name in workload.existing_volumes):
        raise HostError(problem)
    # A job is meant to run beside its service's instance.
    for user in volume.users() if name.startswith(records.INSTANCE) else ():
        if user != name and user.startswith(records.INSTANCE):
            raise HostError(f"the volume {volume} is still used by {user.replace('-', ' ', 1)}")


def _take(
    name: str,
    workload: Workload,
    mount: Mount,
    volume: Volume,
    owner: tuple[int, int],
    image_root: Path | None,
) -> None:
    with volume.starting():
        _check_volume(name, workload, volume)
        volume.make_parents()
        if new := provisioning.is_new(volume):
            provisioning.create(volume, owner, image_root, mount.path)
        # A job leaves the files to their owner if another program uses them, or if it only reads.
        is_owned = (record := volume.record()) is not None and record.user is not None
        only_reads = mount.read_only and not new
        if not (workload.job and is_owned and (volume.users() or only_reads)):
            provisioning.hand_over(volume, owner)
        volume.claim(name)


def _write_files(name: str, mount: Mount, all_: tuple[Mount, ...], owner: tuple[int, int]) -> Path:
    """Every user in the instance may read them, since an entrypoint often changes its user."""
    scripts = {key for key, content in (mount.files or {}).items() if content.startswith(b"#!")}
    if scripts:
        _allow_scripts()
    place = daemons.private_folder(_files_of(name)) / mount.name
    place.mkdir()
    for key, content in (mount.files or {}).items():
        (place / key).write_bytes(content)
    if not mount.single_file:
        # The folder is read-only, so what is mounted inside it needs its mount point beforehand.
        for inner in all_:
            if PurePosixPath(mount.path) in PurePosixPath(inner.path).parents:
                point = place / PurePosixPath(inner.path).relative_to(mount.path)
                (point if _is_folder(inner) else point.parent).mkdir(parents=True, exist_ok=True)
                point.touch()
    for entry in (place, *place.rglob("*")):
        os.chown(entry, *owner)
        entry.chmod(0o555 if entry.is_dir() or entry.name in scripts else 0o444)
    return place / next(iter(mount.files or ())) if mount.single_file else place


def _host_path(mount: Mount, folder: Path, allowed: Set[Permission]) -> Path:
    if Permission.HOST_PATHS not in allowed:
        raise HostError(
            f"the volume {mount.name} is a path of the host, so its agent needs "
            f"`--allow {Permission.HOST_PATHS}`"
        )
    source = Path(os.path.realpath(mount.host_path or ""))
    if not source.exists():
        raise HostError(
            f"the host has no {mount.host_path} for the volume {mount.name}; make it there, "
            "or leave hostPath out to have a kept volume"
        )
    own = (folder, folder / kept.DATA, daemons.RUN_FOLDER)
    if any(source.is_relative_to(place.resolve()) for place in own):
        raise HostError(
            f"the volume {mount.name} names {mount.host_path}, where nodemesh keeps keys and "
            "other services' data; choose another hostPath"
        )
    return source


def _check_access(mount: Mount, source: Path, owner: tuple[int, int]) -> None:
    """Ask the kernel as that user, so that access lists and read-only disks count."""
    facts, (user, group) = source.stat(), owner
    if user == provisioning.CONTAINER_ROOT and all(
        number in CONTAINER_IDS for number in (facts.st_uid, facts.st_gid)
    ):
        return
    descriptor = os.open(source, os.O_PATH)  # The folders above it do not matter to a bind mount.
    try:
        right = "-r" if mount.read_only else "-w"
        denied = subprocess.call(
            [programs.locate("test"), right, f"/proc/self/fd/{descriptor}"],
            pass_fds=[descriptor],
            user=user,
            group=group,
            extra_groups=[],
            env={},
        )
    finally:
        os.close(descriptor)
    if denied:
        verb, rights = ("read", "rX") if mount.read_only else ("write", "rwX")
        raise HostError(
            f"the program is the user {user} on the host, and may not {verb} {mount.host_path}; "
            f"run `chown -R {user}:{group}` or `setfacl -R -m u:{user}:{rights}` on that path"
            + ("" if mount.read_only else ", or give the volume `readOnly: true`")
        )
