"""Further releases of the agent, made by altering the real bundle."""

import hashlib
import io
import shutil
import tarfile

from nodemesh.lab.operator_pod import BUNDLES
from nodemesh.protocol.bundles import Archive
from nodemesh.release.bundle import NATIVE

PACKAGE = "./lib/site-packages/nodemesh"
AGENT = "agent/__main__.py"

CRASHES = "raise SystemExit('this release is broken')"
HANGS = "import time; print('this release waits for ever', flush=True); time.sleep(3600)"


def served(folder):
    """The base archive that a gateway with this folder offers."""
    _, file, sha256, size, unpacked_size = (folder / f"{NATIVE}.txt").read_text().split()
    return Archive(file, sha256, int(size), int(unpacked_size))


def copy_bundles(name):
    """A folder for `control.restart_operator(bundles=...)`. The caller removes it."""
    folder = BUNDLES.with_name(name)  # The operator can read only what lies in `build`.
    shutil.rmtree(folder, ignore_errors=True)
    return shutil.copytree(BUNDLES, folder)


def publish(folder, code="pass", *, module=AGENT, edits=None):
    """Make the folder offer a release whose `module` runs this code first. Return its archive.

    The version stays, and other code gives another hash. `edits` maps further paths in the archive
    to functions of their content.
    """
    edits = {f"{PACKAGE}/{module}": lambda old: f"{code}\n".encode() + old, **(edits or {})}
    # Python would not look at a source file that it has bytecode for.
    stale = tuple(
        "{0}/__pycache__/{2}".format(*name.removesuffix("py").rpartition("/")) for name in edits
    )
    real, packed = served(BUNDLES), io.BytesIO()
    with (
        tarfile.open(BUNDLES / real.file) as source,
        tarfile.open(mode="w:gz", fileobj=packed, compresslevel=1) as target,
    ):
        for member in source:
            content = source.extractfile(member).read() if member.isfile() else b""
            if member.name in edits:
                content = edits.pop(member.name)(content)
                member.size = len(content)
            if not member.name.startswith(stale):
                target.addfile(member, io.BytesIO(content))
    assert not edits, f"the bundle has no {list(edits)}"
    sha256 = hashlib.sha256(packed.getbuffer()).hexdigest()
    file = real.file.replace(real.short_hash, sha256[:12])
    size = (folder / file).write_bytes(packed.getbuffer())
    (folder / f"{NATIVE}.txt").write_text(f"1 {file} {sha256} {size} {real.unpacked_size}\n")
    return served(folder)
