"""The users and groups of an image, whose files are not to be trusted."""

import re
from pathlib import Path

from nodemesh.agent.linux.programs import HostError
from nodemesh.agent.workloads.storage import provisioning
from nodemesh.errors import one_line
from nodemesh.protocol.services import CONTAINER_IDS

_MOST_BYTES = 2**20
_NUMBER = re.compile("[0-9]{1,10}")


def read(root: Path, file: str) -> str:
    """The text of a file in the image's /etc, or "". No link leads out of the image."""
    try:
        if not (place := provisioning.within(root, f"/etc/{file}")).is_file():
            return ""
        with place.open("rb") as opened:
            return opened.read(_MOST_BYTES).decode(errors="replace")
    except (HostError, OSError):
        return ""


def _find(text: str, word: str) -> list[str] | None:
    """The entry of a passwd or group file that has this name or number."""
    entries = (line.split(":") for line in text.splitlines())
    whole = (entry for entry in entries if len(entry) > 3 and _NUMBER.fullmatch(entry[2]))
    return next(
        (entry for entry in whole if word == entry[2 if _NUMBER.fullmatch(word) else 0]), None
    )


def _number(word: str, entry: list[str] | None, kind: str) -> int:
    if not (entry or _NUMBER.fullmatch(word) or word == "root"):
        raise HostError(f"the image has no {kind} {one_line(word, 64)}; give `user` a number")
    number = int(entry[2]) if entry else int(word.replace("root", "0"))
    if number >= len(CONTAINER_IDS):
        raise HostError(
            f"a container has no {kind} {number}; give `user` a number below {len(CONTAINER_IDS)}"
        )
    return number


def resolve(user: str, passwd: str, groups: str) -> tuple[int, int]:
    """The numbers of USER or USER:GROUP. A user that the image does not list has the group 0."""
    name, _, group = user.partition(":")
    entry = _find(passwd, name := name or "0")
    group = group or (entry[3] if entry else "0")
    return _number(name, entry, "user"), _number(group, _find(groups, group), "group")


def missing_entries(user: int, group: int, passwd: str, groups: str) -> dict[str, str]:
    """The files that lack a name for these numbers, each with one added."""
    files = {}
    if not _find(passwd, str(user)):
        name = f"user{user}" if user else "root"
        files["passwd"] = f"{name}:x:{user}:{group}::{'/tmp' if user else '/'}:/bin/sh\n{passwd}"
    if not _find(groups, str(group)):
        files["group"] = f"{f'group{group}' if group else 'root'}:x:{group}:\n{groups}"
    return files
