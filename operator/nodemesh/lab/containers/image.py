"""Builds the operator's image from deploy/Dockerfile, inside the lab.

The lab reaches no public registry and no package index. So a root made of Debian's Python stands
in for the Dockerfile's base image, and pip finds wheels that were downloaded beforehand.
"""

import hashlib
import sys
import tomllib
from pathlib import Path

from nodemesh.errors import NodemeshError
from nodemesh.lab import tools
from nodemesh.lab.containers.engines import REGISTRY
from nodemesh.lab.containers.registry import Registry

REPOSITORY = f"{REGISTRY}/nodemesh"
TAG = "lab"

_CHECKOUT = Path(__file__).parents[4]
_PYTHON = "3.11"
_BASE_IMAGE = f"python:{_PYTHON}-slim"
_BASE_SUITE = "bookworm"  # The Debian release that has this Python.
_BASE_PACKAGES = "base-files,coreutils,dash,libgcc-s1,python-is-python3,python3-venv"
_PIP_SETTINGS = "[global]\nno-index = true\nfind-links = /wheels\n"


def download(progress: tools.Progress) -> None:
    """Fetch what the build needs and lacks. This runs outside the lab, as the caller."""
    if not (_CHECKOUT / "deploy/Dockerfile").exists():
        raise NodemeshError(
            "--kubelet builds the image from a checkout; "
            "run `make setup` in one, and then its .venv/bin/nodemesh"
        )
    if not _base().exists():
        tools.install(progress, {"mmdebstrap": "mmdebstrap"}, {})
        progress(f"Unpacking Debian's Python {_PYTHON}, as the base of the image")
        with tools.staging(_base()) as root:
            options = ["--mode=chrootless", "--variant=extract", f"--include={_BASE_PACKAGES}"]
            tools.fetch("Debian's Python", ["mmdebstrap", *options, _BASE_SUITE, str(root)])
    if not _wheels().exists():
        progress("Downloading the image's Python packages")
        with tools.staging(_wheels()) as wheels:
            pip = [sys.executable, "-m", "pip", "download", f"--dest={wheels}"]
            pip += [f"--python-version={_PYTHON}", "--only-binary=:all:"]
            pip += [f"--constraint={_CHECKOUT / 'constraints.txt'}"]
            tools.fetch("the Python packages", [*pip, *_requirements()])
            (wheels / "pip.conf").write_text(_PIP_SETTINGS)


def prepare(registry: Registry, wheels: Path | None = None) -> list[str]:
    """Make the base image, and return the options with which Podman builds on it offline."""
    registry.import_root(_base(), _BASE_IMAGE)
    return [
        "--pull-never",
        "--layers=false",
        f"--volume={wheels or _wheels()}:/wheels:ro",
        f"--volume={_wheels() / 'pip.conf'}:/etc/pip.conf:ro",
    ]


def build(registry: Registry) -> None:
    options = [f"--file={_CHECKOUT / 'deploy/Dockerfile'}", *prepare(registry)]
    registry.build(_CHECKOUT, f"{REPOSITORY}:{TAG}", options)
    registry.upload(f"{REPOSITORY}:{TAG}")


def _requirements() -> list[str]:
    project = tomllib.loads((_CHECKOUT / "pyproject.toml").read_text())
    return [*project["build-system"]["requires"], *project["project"]["dependencies"]]


def _base() -> Path:
    return tools.folder() / f"image/python-{_PYTHON}"


def _wheels() -> Path:
    wanted = "\n".join([_PYTHON, *_requirements(), (_CHECKOUT / "constraints.txt").read_text()])
    return tools.folder() / f"image/wheels-{hashlib.sha256(wanted.encode()).hexdigest()[:12]}"
