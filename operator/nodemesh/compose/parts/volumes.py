"""`volumes`: kept volumes and paths of the host. It also decides what a project's folder is."""

import posixpath
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from nodemesh.compose import naming
from nodemesh.compose.parts import files
from nodemesh.compose.reading.nodes import Node
from nodemesh.compose.reading.project import located
from nodemesh.compose.service import Json, Service
from nodemesh.errors import some

TMPFS = "the path is an ordinary folder of the container, which is emptied when it restarts"
_MAX_MOUNTS = 100  # Some of them may be left out, so this is above what a spec holds.
_SOURCE_CODE = "the image must hold it; COPY it in the Dockerfile"
_COPIED = (
    "is copied into the manifests, and mounted read-only; add `:ro` if that is right, or use a "
    "volume if the program writes there"
)
_ENGINE_SOCKET = re.compile(r"(docker|podman|containerd)\.sock$")
_TIME_ZONE_FILES = ("/etc/localtime", "/etc/timezone")
_WINDOWS = re.compile(r"[a-zA-Z]:\\|[a-zA-Z]:/[^:]*:/|\\\\")
# These matter only to SELinux and to Docker Desktop, or say what holds anyway.
_HARMLESS = {"", "ro", "rw", "z", "Z", "cached", "delegated", "consistent", "rprivate"}
_CODE = re.compile(r"\.(py|js|jsx|ts|tsx|vue|go|rs|rb|php|java|kt|cs|c|cpp|ex|exs)$")
# Where well-known images keep their data. Docker gives most of them a volume there unasked.
_DATA_FOLDERS = {
    "postgres|postgis|pgvector|timescaledb": "/var/lib/postgresql",
    "mysql|mariadb": "/var/lib/mysql",
    "mongo": "/data/db",
    "redis|valkey|minio": "/data",
    "elasticsearch": "/usr/share/elasticsearch/data",
    "opensearch": "/usr/share/opensearch/data",
    "rabbitmq": "/var/lib/rabbitmq",
    "couchdb": "/opt/couchdb/data",
    "cassandra": "/var/lib/cassandra",
    "mssql/server|azure-sql-edge": "/var/opt/mssql",
}
_DATA_FILE = re.compile(r"\.(db|sqlite3?|rdb|aof|ibd|wt|log)$|^(PG_VERSION|acme\.json)$")
_DATA_PATH = re.compile(
    r"^/var/(lib|log|cache)/|^/config$|"
    r"(data|storage|uploads?|logs?|backups?|cache|media|letsencrypt)$",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class _Mount:
    origin: Node
    kind: str
    source: str
    target: str
    read_only: bool


def _parse(service: Service, entry: Node) -> _Mount:
    if isinstance(entry.value, dict):
        kind, source, target = entry["type"].required, entry["source"].text, entry["target"].text
        read_only = entry["read_only"].boolean()
    elif _WINDOWS.match(entry.required):
        kind, source, target, read_only = "windows", "", f"/{entry.text}", False
    else:
        fields = entry.text.split(":")
        source, target, flags, *rest = ["", *fields, ""] if len(fields) == 1 else [*fields, ""]
        if any(rest) or (len(fields) > 1 and not source):
            raise entry.error("must be [SOURCE:]PATH[:ro]")
        if target in ("ro", "rw"):
            source, target, flags = "", source, target
        kind = "bind" if source.startswith((".", "/", "~")) else "volume"
        read_only = "ro" in flags.split(",")
        if others := sorted(set(flags.split(",")) - _HARMLESS):
            service.notes.add(
                entry, f"is mounted without {', '.join(others)}, which nodemesh lacks"
            )
    if not target.startswith("/"):
        raise entry.error("needs a path in the container that starts with /")
    return _Mount(entry, kind, source, "/" + posixpath.normpath(target).lstrip("/"), read_only)


def _keep(service: Service, mount: _Mount, stem: str, identity: str | None) -> str | None:
    """Add a kept volume, and return its name. Others may name it by `identity` too."""
    owners = service.shared.volumes
    if identity and owners.get(identity) == service.key:
        why = "a volume is mounted once; link the second path to the first in the image"
        service.notes.leave_out(mount.origin, why)
        return None
    if identity and (owner := owners.setdefault(identity, service.key)) != service.key:
        service.notes.add(
            mount.origin,
            f"cannot be shared with {owner}, so neither sees the other's files; give both one "
            "`hostPath` and one node in `placement`, or make a job the service's `beforeRollout`",
        )
    return files.mount(service, mount.origin, stem, mount.target, readOnly=mount.read_only)


def _how_to_fill(service: Service, volume: str) -> str:
    owner = f"job.{service.name}" if service.is_job else service.name
    command = f"nodemesh volume import {owner}/{volume} FILE.tar --node NODE"
    return f"to bring its files along, first run `{command}`"


def _named(service: Service, mount: _Mount) -> None:
    root = service.shared.project.root
    if mount.source not in root["volumes"]:
        hint = "start a path with ./" if "/" in mount.source else "declare it at the top"
        raise mount.origin.error(f"there is no volume {mount.source} under `volumes`; {hint}")
    root["volumes"][mount.source].seen = True
    if name := _keep(service, mount, mount.source, mount.source):
        advice = _how_to_fill(service, name)
        service.notes.add(mount.origin, f"is a new volume; {advice}")


def _folder_as_volume(service: Service, mount: _Mount, path: Path, why: str) -> None:
    if name := _keep(service, mount, path.name, str(path)):
        advice = _how_to_fill(service, name)
        service.notes.add(mount.origin, f"{why}, so it becomes a new kept volume; {advice}")


def _host_path(service: Service, mount: _Mount, path: Path) -> None:
    fields: Json = {"hostPath": str(path), "readOnly": mount.read_only}
    if files.mount(service, mount.origin, path.name, mount.target, **fields):
        service.notes.add(
            mount.origin,
            "must exist on a node with `--allow host-paths`, and does not move with the service; "
            "name that node in `placement`, or remove `hostPath` to get a kept volume",
        )


def _in_build(service: Service, path: Path) -> Path | None:
    """The service's build context, if the path lies in it."""
    if not (build := service.node["build"]):
        return None
    context = located(build["context"] or build.holding("."))
    return context if path.is_relative_to(context) else None


def _is_for_data(mount: _Mount, path: Path) -> bool:
    return any(map(_DATA_PATH.search, (mount.target, path.name)))


def _is_writable_folder(mount: _Mount, path: Path) -> bool:
    """A guess, for a path that is missing or is not to be read."""
    like_file = path.suffix not in ("", ".d") and not mount.source.endswith("/")
    is_file = path.is_file() or (like_file and bool(PurePosixPath(mount.target).suffix))
    is_own_settings = mount.source.startswith("~/.")
    return not (mount.read_only or is_file or is_own_settings)


def _missing(service: Service, mount: _Mount, path: Path) -> bool:
    """Return whether it was left out for being source code."""
    absent = f"there is no {mount.source}"
    if _in_build(service, path) and not _is_for_data(mount, path):
        service.notes.leave_out(mount.origin, f"{absent}; if it is source code, {_SOURCE_CODE}")
        return True
    if _is_writable_folder(mount, path):
        _folder_as_volume(service, mount, path, absent)
    else:
        service.notes.leave_out(mount.origin, f"{absent}; add it, and import again")
    return False


def _folder(service: Service, mount: _Mount, path: Path, targets: list[str]) -> bool:
    """Return whether it was left out for being source code."""
    context, project = _in_build(service, path), service.shared.project
    listed = files.listing(path)
    names = [file.name for file in listed or ()]
    if path in (context, project.folder) or (context and any(map(_CODE.search, names))):
        service.notes.leave_out(mount.origin, f"it is source code, so {_SOURCE_CODE}")
        return True
    is_data = _is_for_data(mount, path) or any(map(_DATA_FILE.search, names))
    if not mount.read_only and (is_data or listed == []):
        _folder_as_volume(service, mount, path, "it seems to be for the program's own data")
    elif listed == []:
        service.notes.leave_out(mount.origin, "it is empty and read-only; add files, or drop this")
    elif why := files.add_folder(service, mount.origin, path, listed, mount.target, targets):
        if mount.read_only or context:
            service.notes.leave_out(mount.origin, f"{why}, so {_SOURCE_CODE}")
        else:
            _folder_as_volume(service, mount, path, why)
    elif not mount.read_only:
        service.notes.add(mount.origin, _COPIED)
    return False


def _bind(service: Service, mount: _Mount, targets: list[str]) -> bool:
    """Return whether it was left out for being source code."""
    origin, notes = mount.origin, service.notes
    path = located(origin.holding(mount.source))
    roots = (service.shared.project.folder, origin.folder)
    if _ENGINE_SOCKET.search(mount.source):
        why = "nodes run no Docker, and its socket would give root on the host"
        notes.leave_out(origin, f"{why}; a program that manages containers cannot work here")
    elif mount.source in _TIME_ZONE_FILES:
        notes.leave_out(origin, "it would need `--allow host-paths`; set the variable TZ instead")
    elif mount.source.startswith("/") and not any(map(path.is_relative_to, roots)):
        _host_path(service, mount, path)
    elif mount.source.startswith("~") or not files.is_inside(path, roots):
        why = "it lies outside the project and is not read"
        if _is_writable_folder(mount, path):
            _folder_as_volume(service, mount, path, why)
        else:
            notes.leave_out(origin, f"{why}; copy it in, or name it under `configs` or `secrets`")
    elif path.is_dir():
        return _folder(service, mount, path, targets)
    elif not path.exists():
        return _missing(service, mount, path)
    elif _DATA_FILE.search(path.name) and not mount.read_only:
        notes.leave_out(origin, "the program writes to it; mount a volume at its folder")
    elif files.add_file(service, origin, path, mount.target) and not mount.read_only:
        notes.add(origin, _COPIED)
    return False


def convert(service: Service) -> None:
    """Of two mounts at one path the last wins, as it does when files are merged."""
    parsed = [_parse(service, entry) for entry in service.node["volumes"].entries()]
    mounts = {mount.target: mount for mount in parsed}
    if len(mounts) > _MAX_MOUNTS:
        raise service.node["volumes"].error(f"has over {_MAX_MOUNTS} entries; a service takes 32")
    for mount in parsed:
        if mounts[mount.target] is not mount:
            mount.origin.settle()
    source_code: list[str] = []
    for mount in sorted(mounts.values(), key=lambda mount: mount.kind != "bind"):
        if mount.kind == "bind":
            if _bind(service, mount, list(mounts)):
                source_code.append(mount.target)
        elif mount.kind == "tmpfs":
            service.notes.leave_out(mount.origin, TMPFS)
        elif mount.kind != "volume":
            why = "only volumes and Linux paths can be mounted; put the files in the project"
            service.notes.leave_out(mount.origin, why)
        elif mount.source:
            _named(service, mount)
        elif any(map(PurePosixPath(mount.target).is_relative_to, source_code)):
            why = "it lies in a mount of source code that is left out too; nothing is needed"
            service.notes.leave_out(mount.origin, why)
        else:
            _keep(service, mount, naming.label(mount.target), None)
    _keep_database(service)


def _keep_database(service: Service) -> None:
    """Give a well-known image the volume that the file leaves to Docker."""
    image, origin = service.spec["image"], service.node["image"]
    if service.is_job or "bitnami" in image:  # Its images have the same names and other folders.
        return
    mounted = [volume["mountPath"] for volume in service.spec.get("volumes", ())]
    for names, folder in _DATA_FOLDERS.items():
        # PostgreSQL before 18 wants its volume one level down, at `data`.
        kept = any(map(PurePosixPath(folder, "data").is_relative_to, mounted))
        known = re.search(rf"(^|/)({names})([:@]|$)", origin.text)
        if known and not kept and (name := files.mount(service, origin, "data", folder)):
            why = f"keeps its data in {folder}, so it gets a kept volume there"
            service.notes.add(origin, f"{why}; {_how_to_fill(service, name)}")


def note_stateless(services: list[Service]) -> None:
    """Docker keeps what a container writes until that is removed, and users come to rely on it."""
    if names := [each.key for each in services if not (each.is_job or each.writable_volumes)]:
        services[0].notes.add(
            services[0].shared.project.root,
            f"unlike in Docker, the files that {some(names, 20)} may write are gone at each "
            "restart; mount a volume where one keeps data",
        )
