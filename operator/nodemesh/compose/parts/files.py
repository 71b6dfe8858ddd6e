"""Mounted files: those of the project, and its `secrets` and `configs`."""

import os
import posixpath
import shlex
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from nodemesh.compose import confidential, naming
from nodemesh.compose.reading.nodes import Node
from nodemesh.compose.reading.project import located
from nodemesh.compose.service import Json, Service
from nodemesh.compose.stores import MAX_BYTES, Kind
from nodemesh.errors import some
from nodemesh.planning.services.program import MAX_TAKEN_BYTES

MAX_ENTRIES = 200  # In a folder, with those of the folders in it.
_CLUTTER = (".git", ".gitkeep", ".gitignore", ".keep", ".DS_Store")
_FIELDS: dict[Kind, str] = {"ConfigMap": "configMap", "Secret": "secret"}


def mount(
    service: Service, origin: Node, stem: str, target: str, **fields: str | bool
) -> str | None:
    """Add a volume to the spec, and return its name, which is made from `stem`."""
    volumes = service.spec.get("volumes", ())
    if any(volume["mountPath"] == target for volume in volumes):
        service.notes.leave_out(origin, f"something else is mounted at {target}; keep one")
        return None
    name = naming.unique(stem, {volume["name"] for volume in volumes})
    entry: Json = {"name": name, "mountPath": target}
    entry |= {field: value for field, value in fields.items() if value}
    return name if service.append(origin, "volumes", entry) else None


def is_inside(path: Path, roots: Iterable[Path]) -> bool:
    real = Path(os.path.realpath(path))
    return any(real.is_relative_to(os.path.realpath(root)) for root in roots)


def listing(folder: Path) -> list[Path] | None:
    """All but the folders below it. Return None if they are too many, or one cannot be read."""
    found, pending, count = list[Path](), [folder], 0
    while pending:
        try:
            with os.scandir(pending.pop()) as entries:
                for entry in (entry for entry in entries if entry.name not in _CLUTTER):
                    if (count := count + 1) > MAX_ENTRIES:
                        return None
                    (pending if entry.is_dir(follow_symlinks=False) else found).append(Path(entry))
        except OSError:
            return None
    return sorted(found)


def _read(service: Service, path: Path, most: int) -> bytes | str:
    """Return its content, or why that cannot be used."""
    try:
        if not path.is_file():
            return (
                f"{path.name} is no ordinary file" if path.exists() else f"there is no {path.name}"
            )
        with path.open("rb") as stream:
            content = stream.read(most + 1)
    except OSError as error:
        return f"{path.name} cannot be read ({error.strerror})"
    service.shared.project.budget.spend_on_file(service.node, len(content))
    too_large = "it is above the limit of 1 MB for a mount, or of 2 MB for those of a service"
    return content if len(content) <= most else too_large


def _room(service: Service) -> int:
    """How many bytes its next mount may have."""
    stores, taken = service.shared.stores.by_name, 0
    for name, only in service.stored():
        files = (stores[name].data or {}).items()
        taken += sum(len(data) for key, data in files if only in (None, key))
    return max(min(MAX_BYTES, MAX_TAKEN_BYTES - taken), 0)


def _kind(path: Path, content: bytes) -> Kind:
    return "Secret" if confidential.is_secret_file(path, content) else "ConfigMap"


def _note_programs(service: Service, origin: Node, contents: dict[Path, bytes]) -> None:
    programs = [
        path.name
        for path, content in contents.items()
        if content.startswith(b"\x7fELF") and path.stat().st_mode & 0o111
    ]
    if programs:
        service.notes.add(origin, f"{some(programs)} will not be executable; put it in the image")


def _mount_file(service: Service, origin: Node, path: Path, content: bytes, target: str) -> bool:
    kind, key = _kind(path, content), naming.data_key(path.name)
    source = {_FIELDS[kind]: service.shared.stores.add(kind, path.name, {key: content}, origin)}
    return bool(mount(service, origin, path.name, target, **source, key=key))


def add_file(service: Service, origin: Node, path: Path, target: str) -> bool:
    if isinstance(content := _read(service, path, _room(service)), str):
        service.notes.leave_out(origin, f"{content}; put it in the image, or in a volume")
        return False
    _note_programs(service, origin, {path: content})
    return _mount_file(service, origin, path, content, target)


def _is_flat(
    place: PurePosixPath, contents: dict[Path, bytes], others: list[PurePosixPath]
) -> bool:
    """Whether a folder can be one ConfigMap or Secret, in which nothing else can be mounted."""
    plain = all(naming.data_key(path.name) == path.name for path in contents)
    kinds = {_kind(path, content) for path, content in contents.items()}
    return plain and len(kinds) == 1 and not any(place in other.parents for other in others)


def _mount_folder(service: Service, origin: Node, contents: dict[Path, bytes], target: str) -> None:
    first, content = next(iter(contents.items()))
    kind, name = _kind(first, content), first.parent.name
    data = {path.name: content for path, content in contents.items()}
    source = {_FIELDS[kind]: service.shared.stores.add(kind, name, data, origin)}
    mount(service, origin, name, target, **source)


def add_folder(
    service: Service,
    origin: Node,
    folder: Path,
    listed: list[Path] | None,
    target: str,
    targets: list[str],
) -> str | None:
    """Return why it does not fit in ConfigMaps. `targets` are all the service's mount points.

    Where a folder has other folders or a mount in it, each of its files is mounted by itself.
    """
    if listed is None:
        return f"it has over {MAX_ENTRIES} files, or cannot be read"
    room, roots = _room(service), (service.shared.project.folder, origin.folder)
    readable = [path for path in listed if is_inside(path, roots) and path.is_file()]
    by_place = defaultdict[PurePosixPath, dict[Path, bytes]](dict)
    for path in readable:
        if isinstance(content := _read(service, path, room), str):
            return content
        by_place[PurePosixPath(target, path.parent.relative_to(folder))][path] = content
        room -= len(content)
    others = [*by_place, *map(PurePosixPath, targets)]
    flat = {place for place, contents in by_place.items() if _is_flat(place, contents, others)}
    if sum(1 if p in flat else len(c) for p, c in by_place.items()) > service.room("volumes"):
        return "it would take more mounts than the 32 that a service may have"
    if skipped := [path.name for path in listed if path not in readable]:
        why = "since only ordinary files of the project are read; copy them in"
        service.notes.add(origin, f"is mounted without {some(skipped)}, {why}")
    for place, contents in by_place.items():
        _note_programs(service, origin, contents)
        if place in flat:
            _mount_folder(service, origin, contents, str(place))
            continue
        for path, content in contents.items():
            if str(place / path.name) not in targets:
                _mount_file(service, origin, path, content, str(place / path.name))
    return None


def _content(service: Service, definition: Node) -> bytes | str:
    """Return what a secret or a config holds, or why that is not known."""
    project, external = service.shared.project, definition["external"]
    if external.children or external.boolean():
        external.settle()
        return "it is external"
    if file := definition["file"]:
        if not is_inside(path := located(file), (project.folder, file.folder)):
            service.notes.add(file, "lies outside the project; check that it is meant to be read")
        return _read(service, path, MAX_BYTES)
    if variable := definition["environment"]:
        value = project.variables[service.key].get(variable.required, variable)
        return f"{variable.text} is not set" if value is None else os.fsencode(value)
    if not definition["content"]:
        raise definition.error("needs one of file, environment, content and external")
    return definition["content"].text.encode()


def _grant(service: Service, section: str, entry: Node, name: str, target: str) -> None:
    definitions, stores = service.shared.project.root[section], service.shared.stores
    if not (definition := definitions[name]):
        raise entry.error(f"there is no {name} under `{section}` at the top; declare it there")
    content, key = _content(service, definition), naming.data_key(name)
    kind: Kind = "Secret" if section == "secrets" else "ConfigMap"
    if isinstance(content, str):
        store = stores.expect(
            kind, name, definition, content, shlex.quote(f"--from-file={key}=FILE")
        )
    elif len(content) > _room(service):
        service.notes.leave_out(
            entry, "a service mounts at most 2 MB; put large files in its image"
        )
        return
    else:
        if kind == "Secret" or _kind(Path(definition["file"].text or name), content) == "Secret":
            kind = "Secret"
            service.shared.confidential.update(definition.walk())
        store = stores.add(kind, name, {key: content}, definition)
    mount(service, entry, name, target, **{_FIELDS[kind]: store}, key=key)


def convert(service: Service) -> None:
    for section, folder in (("secrets", "/run/secrets"), ("configs", "/")):
        granted: dict[str, tuple[Node, str]] = {}
        for entry in service.node[section].entries():
            long = isinstance(entry.value, dict)
            name = entry["source"].required if long else entry.required
            target = posixpath.join(folder, (entry["target"].text if long else "") or name)
            granted[posixpath.normpath(target)] = entry, name
        for target, (entry, name) in granted.items():
            _grant(service, section, entry, name, target)
