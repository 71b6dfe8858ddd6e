"""Reads the files, folders and standard input that a command was given."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from nodemesh.manifests import syntax
from nodemesh.manifests.faults import Fault
from nodemesh.manifests.objects import Manifest, objects

STANDARD_INPUT = "-"
_SUFFIXES = (".yaml", ".yml", ".json")


def _in_folder(folder: str) -> list[str]:
    def refuse(error: OSError) -> None:
        raise error

    found: list[str] = []
    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        found += (str(p) for p in paths if p.suffix in _SUFFIXES and p.stem != "kustomization")
    return found


def _files(arguments: Sequence[str]) -> Iterator[str | Fault]:
    for argument in arguments:
        try:
            folder = argument != STANDARD_INPUT and Path(argument).is_dir()
            found = _in_folder(argument) if folder else [argument]
        except OSError as error:
            yield Fault(error.filename, None, f"cannot be read: {error.strerror}")
        else:
            yield from found
            if not found:
                yield Fault(argument, None, "holds no .yaml, .yml or .json file")


def _documents(file: str) -> list[syntax.Document | Fault]:
    if file == STANDARD_INPUT:
        return syntax.documents("<stdin>", sys.stdin.buffer.read(syntax.MAX_BYTES + 1))
    try:
        with Path(file).open("rb") as stream:
            return syntax.documents(file, stream.read(syntax.MAX_BYTES + 1))
    except OSError as error:
        return [Fault(file, None, f"cannot be read: {error.strerror}")]


def documents(arguments: Sequence[str]) -> Iterator[syntax.Document | Fault]:
    seen = set()
    for file in _files(arguments):
        if isinstance(file, Fault):
            yield file
        elif (real := os.path.realpath(file)) not in seen:
            seen.add(real)
            yield from _documents(file)


def manifests(
    found: Iterable[syntax.Document | Fault], namespace: str
) -> Iterator[Manifest | Fault]:
    """Yield each nodemesh object, and a fault for each input that cannot be read as one."""
    for each in found:
        yield from [each] if isinstance(each, Fault) else objects(each, namespace)


def read(arguments: Sequence[str], namespace: str) -> Iterator[Manifest | Fault]:
    return manifests(documents(arguments), namespace)
