"""Runs a program of this machine under a Pod's security context, with no container engine.

The user, the capabilities, privilege escalation and the read-only root are applied. The seccomp
profile belongs to the container runtime, and is not.
"""

import shlex
import stat
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any


def command(
    context: Mapping[str, Any], mounts: Mapping[Path, Path], visible: Sequence[Path]
) -> list[str]:
    """Return a command prefix that applies the security context.

    `context` is the container's security context merged into the Pod's. `mounts` maps a folder
    under /run to its source. `visible` lists the folders that hold the program.
    """
    steps: list[Sequence[str | Path]] = [("mount", "-t", "tmpfs", "-o", "mode=755", "run", "/run")]
    for target, source in mounts.items():
        steps += [("mkdir", "-p", target), ("mount", "--bind", source, target)]
    steps += _make_reachable(visible)
    if context.get("readOnlyRootFilesystem"):
        steps.append(("mount", "-o", "remount,bind,ro", "/"))
    lines = [shlex.join(map(str, step)) for step in steps]
    script = "\n".join(["set -e", "umask 022", *lines, "cd /", 'exec "$@"'])
    return ["unshare", "--mount", "sh", "-c", script, "sh", *_setpriv(context)]


def _setpriv(context: Mapping[str, Any]) -> list[str]:
    user, group = context.get("runAsUser", 0), context.get("runAsGroup", 0)
    words = ["setpriv", f"--reuid={user}", f"--regid={group}", "--clear-groups"]
    if "ALL" in context.get("capabilities", {}).get("drop", ()):
        words += ["--inh-caps=-all", "--bounding-set=-all"]
    if not context.get("allowPrivilegeEscalation", True):
        words.append("--no-new-privs")
    return [*words, "--"]


def _make_reachable(folders: Sequence[Path]) -> list[Sequence[str | Path]]:
    """Python and the checkout are often in a home folder, which other users may not enter.

    Each such parent is covered by an empty folder, into which only `folders` are mounted again.
    """
    hidden = {
        folder: parent
        for folder in sorted({folder.resolve() for folder in folders if folder.is_dir()})
        for parent in folder.parents
        if not parent.stat().st_mode & stat.S_IXOTH
    }
    kept = {folder: f"/run/kept/{number}" for number, folder in enumerate(hidden)}
    steps: list[Sequence[str | Path]] = []
    for folder, place in kept.items():
        steps += [("mkdir", "-p", place), ("mount", "--bind", folder, place)]
    for parent in sorted(set(hidden.values())):
        steps.append(("mount", "-t", "tmpfs", "-o", "mode=755", "cover", parent))
    for folder, place in kept.items():
        steps += [("mkdir", "-p", folder), ("mount", "--move", place, folder)]
    return steps
