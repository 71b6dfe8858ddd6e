"""The licences of what a bundle holds, and where its source is."""

import shutil
from pathlib import Path

from nodemesh.errors import NodemeshError
from nodemesh.release.debian import Package
from nodemesh.release.tree import Tree

_INTRODUCTION = """\
The programs and libraries here are unchanged files of Debian packages. Each package's copyright
and licence are in licenses/, and the licences that those refer to are in licenses/common/.

Debian publishes the source of each, and its snapshot archive keeps every past version. Fetch it
on a Debian system with the command shown. A program that is written in Go also holds the source
packages that `apt-cache show PACKAGE` lists under Built-Using or Static-Built-Using.

"""
_TIED = """\
The exception is programs/{name}, in which patchelf has set the paths of the loader and libraries.

"""
_LIBRARIES = """
The Python libraries are their authors' own wheels, and each has its licence in its .dist-info
folder under lib/site-packages/. Fetch a library's source with the command shown.

"""


def write(tree: Tree, libraries: dict[str, str]) -> None:
    folder = tree.root / "licenses"
    (base_files,) = (package for package in tree.available if package.name == "base-files")
    shutil.copytree(base_files.root / "usr/share/common-licenses", folder / "common")
    text = _INTRODUCTION + "".join(_TIED.format(name=name) for name in tree.tied)
    for package in sorted(tree.used, key=lambda package: package.name):
        shutil.copy(_copyright(package, tree.available), folder / package.name)
        source = f"{package.source}={package.source_version}"
        text += f"{package.name} {package.version}: apt-get source {source}\n"
    text += _LIBRARIES if libraries else ""
    for name, version in libraries.items():
        text += f"{name} {version}: pip download --no-deps --no-binary {name} {name}=={version}\n"
    (tree.root / "SOURCES").write_text(text)


def _copyright(package: Package, others: list[Package]) -> Path:
    """Packages that are built from one source may share one file."""
    for candidate in (package, *(other for other in others if other.source == package.source)):
        if (file := candidate.root / "usr/share/doc" / candidate.name / "copyright").is_file():
            return file
    raise NodemeshError(f"the package {package.name} has no copyright file")
