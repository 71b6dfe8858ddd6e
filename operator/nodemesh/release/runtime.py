"""The bundle's Python, the libraries that the agent imports, and the agent."""

import importlib.metadata
import shutil
import sys
from pathlib import Path

import nodemesh
from nodemesh.release.commands import run
from nodemesh.release.tree import Tree, write_script

_VERSION = "3.13"
_PYTHON = f"python{_VERSION}"
PACKAGES = (f"{_PYTHON}-minimal", f"lib{_PYTHON}-stdlib", "libgcc-s1", "libstdc++6")
_LIBRARIES = (
    *("aiohttp", "cronsim", "cryptography", "dnspython", "durationpy"),
    *("msgpack", "msgspec", "python-json-logger", "pyyaml", "typer", "tzdata"),
)
_SITE = "lib/site-packages"
_UNUSED_STDLIB = (
    *("test", "unittest", "pydoc_data", "_pyrepl", "venv", "sqlite3", "dbm", "curses", "xmlrpc"),
    *("_test*", "_sqlite3*", "_dbm*", "_curses*", "readline*", "xx*", "_codecs_*"),
    *("sitecustomize.py", "EXTERNALLY-MANAGED"),
)
# Typer requires these for coloured help, which the command turns off.
_UNUSED_LIBRARIES = ("rich", "pygments", "markdown_it", "markdown_it_py", "mdurl")
_UNUSED_SUBPACKAGES = ("__pycache__", "api", "controllers", "gateway", "kube", "lab", "release")

# This resolves symlinks, so a running process keeps its release when the link `current` changes.
_PYTHON_LAUNCHER = f"""\
#!/bin/sh
bundle=$(CDPATH='' cd -P "${{0%/*}}/.." && pwd) || exit
exec "$bundle/loader/{_PYTHON}" --library-path "$bundle/lib" --argv0 "$bundle/bin/python" \\
    "$bundle/libexec/{_PYTHON}" -B -X utf8 "$@"
"""
_COMMAND = """\
#!/bin/sh
exec "${0%/*}/python" -I -m nodemesh "$@"
"""


def add_python(tree: Tree) -> Path:
    """Add Python and its standard library, and return the path of its launcher."""
    tree.add_executable(_PYTHON)
    tree.add_folder(f"usr/lib/{_PYTHON}", f"lib/{_PYTHON}", _UNUSED_STDLIB)
    for module in (tree.root / "lib" / _PYTHON).rglob("*.so"):
        tree.add_libraries_of(module)
    write_script(tree.root / "bin/python", _PYTHON_LAUNCHER)
    # With this file, Python reads nothing of the host's own Python or its environment.
    folders = (f"lib/{_PYTHON}", f"lib/{_PYTHON}/lib-dynload", _SITE)
    (tree.root / "bin/python._pth").write_text("".join(f"../{folder}\n" for folder in folders))
    return tree.root / "bin/python"


def add_agent(tree: Tree, machine: str, constraints: Path) -> dict[str, str]:
    """Add nodemesh and its libraries, and return the libraries' versions."""
    site = tree.root / _SITE
    platforms = (f"--platform=manylinux_2_{minor}_{machine}" for minor in range(17, 42))
    run(
        *(sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", f"--target={site}"),
        *(f"--python-version={_VERSION}", "--only-binary=:all:", *platforms),
        *(f"--constraint={constraints}", *_LIBRARIES),
    )
    shutil.rmtree(site / "bin", ignore_errors=True)
    for name in _UNUSED_LIBRARIES:
        for folder in (*site.glob(name), *site.glob(f"{name}-*.dist-info")):
            shutil.rmtree(folder)
    for record in site.glob("*.dist-info/RECORD"):  # It varies with the builder's own Python.
        record.unlink()
    for module in site.rglob("*.so"):
        tree.add_libraries_of(module)
    source = Path(nodemesh.__file__).parent
    shutil.copytree(source, site / "nodemesh", ignore=shutil.ignore_patterns(*_UNUSED_SUBPACKAGES))
    write_script(tree.root / "bin/nodemesh", _COMMAND)
    found = importlib.metadata.distributions(path=[str(site)])
    return dict(sorted((library.name, library.version) for library in found))


def compile_modules(tree: Tree, native_python: Path) -> None:
    """Bytecode is the same on every architecture, and saves seconds at each start."""
    run(
        *(native_python, "-m", "compileall", "-q", "--invalidation-mode=unchecked-hash"),
        *("-s", tree.root, tree.root / "lib"),
    )
