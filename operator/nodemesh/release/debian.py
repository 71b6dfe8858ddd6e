"""Debian's packages of any release and architecture, verified by apt and only unpacked."""

import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from nodemesh.errors import NodemeshError
from nodemesh.release.commands import run

_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")


@dataclass(frozen=True)
class Package:
    name: str
    version: str
    source: str
    source_version: str
    root: Path  # The folder into which it was unpacked.


def mirror() -> str:
    """DEBIAN_MIRROR, or else the mirror that this machine's apt uses."""
    if chosen := os.environ.get("DEBIAN_MIRROR"):
        return chosen.rstrip("/")
    for uri in run("apt-get", "indextargets", "--no-release-info", "--format=$(REPO_URI)").split():
        if uri.endswith("/debian/"):
            return uri.rstrip("/")
    raise NodemeshError("apt uses no Debian mirror here; name one in DEBIAN_MIRROR")


class Repository:
    """A Debian repository with its own apt state in `cache`. The machine's is not touched."""

    def __init__(self, suite: str, architecture: str, cache: Path) -> None:
        if not _KEYRING.exists():
            raise NodemeshError(f"{_KEYRING} is missing; install debian-archive-keyring")
        self._folder = cache.absolute() / f"{suite}-{architecture}"
        for name in ("lists/partial", "archives/partial", "empty", "unpacked"):
            (self._folder / name).mkdir(parents=True, exist_ok=True)
        main = mirror()
        security = os.environ.get("DEBIAN_SECURITY_MIRROR", f"{main}-security")
        suites = {suite: main, f"{suite}-backports": main, f"{suite}-security": security}
        sources = (f"deb [signed-by={_KEYRING}] {uri} {s} main\n" for s, uri in suites.items())
        (self._folder / "sources.list").write_text("".join(sources))
        (self._folder / "status").touch()
        settings = {
            "APT::Architecture": architecture,
            "APT::Architectures": architecture,
            "APT::Install-Recommends": "false",
            "APT::Update::Error-Mode": "any",
            "Acquire::Languages": "none",
            "Debug::NoLocking": "true",
            "Dir::Cache": self._folder,
            "Dir::Etc::Preferences": self._folder / "empty/preferences",
            "Dir::Etc::PreferencesParts": self._folder / "empty",
            "Dir::Etc::SourceList": self._folder / "sources.list",
            "Dir::Etc::SourceParts": self._folder / "empty",
            "Dir::State": self._folder,
            "Dir::State::status": self._folder / "status",
        }
        lines = [f'{name} "{value}";' for name, value in settings.items()]
        # The machine's hooks would act on the machine's own package lists.
        lines += [f"#clear APT::Update::Post-Invoke{end};" for end in ("", "-Success")]
        (self._folder / "apt.conf").write_text("\n".join([*lines, ""]))
        self._apt("update")

    def fetch(self, wanted: Iterable[str]) -> list[Package]:
        """Unpack these packages and their dependencies. `NAME/SUITE` picks one from backports."""
        planned = self._apt("install", "--simulate", *wanted).splitlines()
        rows = (line.split() for line in planned if line.startswith("Inst "))
        versions = {row[1]: row[2].lstrip("(") for row in rows}
        roots = {name: self._folder / "unpacked" / f"{name}_{v}" for name, v in versions.items()}
        if missing := [f"{n}={versions[n]}" for n, root in roots.items() if not root.exists()]:
            self._apt("download", *missing)
        for archive in self._folder.glob("*.deb"):
            self._unpack(archive)
        return [_package(name, versions[name], root) for name, root in sorted(roots.items())]

    def _unpack(self, archive: Path) -> None:
        fields = "${Package}_${Version} ${source:Package} ${source:Version}"
        name, source = run("dpkg-deb", "--show", f"--showformat={fields}", archive).split(" ", 1)
        staged, root = self._folder / "staged", self._folder / "unpacked" / name
        for folder in (staged, root):
            shutil.rmtree(folder, ignore_errors=True)
        run("dpkg-deb", "--extract", archive, staged)
        (staged / "source").write_text(source)
        staged.rename(root)
        archive.unlink()

    def _apt(self, *arguments: str) -> str:
        configuration = f"--config-file={self._folder / 'apt.conf'}"
        return run("apt-get", "--quiet", "--yes", configuration, *arguments, cwd=self._folder)


def _package(name: str, version: str, root: Path) -> Package:
    source, source_version = (root / "source").read_text().split()
    return Package(name, version, source, source_version, root)
