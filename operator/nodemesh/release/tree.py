"""A folder of Debian's programs that runs anywhere, because it holds their libraries and loader.

programs/NAME   a script that starts libexec/NAME through loader/NAME
loader/NAME     a link to the loader; the kernel names the process after it
lib/            the loader and every library

A static program, and one that is tied to the tree's place, lies in programs/ itself.
"""

import hashlib
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from elftools.elf.dynamic import DynamicSegment
from elftools.elf.elffile import ELFFile

from nodemesh.errors import NodemeshError
from nodemesh.protocol.bundles import PROGRAMS
from nodemesh.release.commands import run
from nodemesh.release.debian import Package

_PLACES = {"netavark": "usr/lib/podman/netavark"}
_LAUNCHER = """\
#!/bin/sh
exec "${{0%/*}}/../loader/{name}" --library-path "${{0%/*}}/../lib" --argv0 {name} \\
    "${{0%/*}}/../libexec/{name}" "$@"
"""


def _needed_libraries(file: Path) -> Iterator[str]:
    with file.open("rb") as stream:
        for segment in ELFFile(stream).iter_segments():
            if isinstance(segment, DynamicSegment):
                yield from (vars(tag)["needed"] for tag in segment.iter_tags("DT_NEEDED"))


def write_script(path: Path, text: str) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


class Tree:
    def __init__(self, root: Path, packages: Iterable[Package]) -> None:
        self.root = root
        self.available = list(packages)
        self.used: set[Package] = set()
        self.tied: list[str] = []
        for name in ("lib", "libexec", "loader"):
            (root / name).mkdir(parents=True)

    def add_program(self, name: str) -> None:
        if self.add_executable(name):
            write_script(self.root / PROGRAMS / name, _LAUNCHER.format(name=name))
        else:
            (self.root / PROGRAMS).mkdir(exist_ok=True)
            (self.root / "libexec" / name).rename(self.root / PROGRAMS / name)

    def add_executable(self, name: str) -> bool:
        """Copy a program and its libraries. Return whether it is dynamically linked."""
        program = self._copy(_PLACES.get(name, f"usr/*bin/{name}"), self.root / "libexec" / name)
        if not any(_needed_libraries(program)):
            return False
        self.add_libraries_of(program)
        (loader,) = (self.root / "lib").glob("ld-linux*")
        (self.root / "loader" / name).symlink_to(f"../lib/{loader.name}")
        return True

    def tie(self, name: str, place: Path, patchelf: Path) -> None:
        """Have a program name its loader and libraries itself. The tree must then be at `place`.

        Started through the loader, a program that runs /proc/self/exe would run the loader.
        """
        (self.root / "loader" / name).unlink()
        (loader,) = (self.root / "lib").glob("ld-linux*")
        program = (self.root / "libexec" / name).replace(self.root / PROGRAMS / name)
        # Unlike a RUNPATH, an RPATH also applies to the libraries' own libraries.
        run(patchelf, "--force-rpath", "--set-rpath", place / "lib", program)
        # In the other order, or in one run, patchelf 0.18 makes a program that crashes.
        run(patchelf, "--set-interpreter", place / "lib" / loader.name, program)
        self.tied.append(name)

    def content_hash(self) -> str:
        digest = hashlib.sha256()
        for file in sorted(filter(Path.is_file, self.root.rglob("*"))):
            digest.update(f"{file.relative_to(self.root)}\0".encode())
            digest.update(hashlib.sha256(file.read_bytes()).digest())
        return digest.hexdigest()

    def add_libraries_of(self, file: Path) -> None:
        for name in _needed_libraries(file):
            if not (library := self.root / "lib" / name).exists():
                self.add_libraries_of(self._copy(f"usr/lib/*-linux-gnu/{name}", library))

    def add_folder(self, source: str, target: str, without: Iterable[str]) -> None:
        """Copy the folder `source` from every package that has it, merging them in `target`."""
        ignore = shutil.ignore_patterns(*without)
        for package in self.available:
            if (folder := package.root / source).is_dir():
                shutil.copytree(folder, self.root / target, ignore=ignore, dirs_exist_ok=True)
                self.used.add(package)

    def _copy(self, pattern: str, target: Path) -> Path:
        for package in self.available:
            for file in package.root.glob(pattern):
                if file.resolve().is_relative_to(package.root.resolve()):
                    self.used.add(package)
                    return Path(shutil.copy(file, target))
        raise NodemeshError(f"none of the bundle's packages has {pattern}; add the one that does")
