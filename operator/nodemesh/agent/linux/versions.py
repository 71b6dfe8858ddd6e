"""Refusing a program that is too old, before it fails in a way that is harder to read."""

import re
from collections.abc import Mapping
from pathlib import Path

from nodemesh.agent.linux import programs
from nodemesh.agent.linux.programs import HostError

# Each program's title, the argument that makes it print its version, and the oldest that will do.
_REQUIREMENTS: dict[str, tuple[str, str, tuple[int, ...]]] = {
    "bird": ("BIRD", "--version", (2, 0)),  # It has channels.
    "caddy": ("Caddy", "version", (2, 8)),  # It has inline trust pools.
    "conmon": ("conmon", "--version", (2, 1)),  # This is the oldest that is tested.
    "crun": ("crun", "--version", (1, 8)),  # This is the oldest that is tested.
    "etcd": ("etcd", "--version", (3, 4)),  # It has learners.
    "nft": ("nftables", "--version", (0, 9, 3)),  # It has --terse.
    "podman": ("Podman", "--version", (4, 3)),  # It lets the kernel map an image's owners.
    "serf": ("Serf", "version", (0, 7)),  # It has disable_coordinates.
}
_known: dict[tuple[str, int, int], tuple[int, ...]] = {}


def _dotted(numbers: tuple[int, ...]) -> str:
    return ".".join(map(str, numbers))


async def of(program: str, environment: Mapping[str, str] | None = None) -> tuple[int, ...]:
    """The version of a program, given by name or path. It is empty if the build prints none."""
    path = programs.locate(program)
    facts = Path(path).stat()
    if (identity := (path, facts.st_ino, facts.st_mtime_ns)) not in _known:
        _, argument, _ = _REQUIREMENTS[Path(path).name]
        printed = await programs.run(program, argument, environment=environment, with_errors=True)
        found = re.search(rb"\d{1,4}(\.\d{1,4}){1,2}", printed)
        _known[identity] = tuple(map(int, found[0].split(b"."))) if found else ()
    return _known[identity]


async def locate(program: str) -> str:
    """Like `programs.locate`, but it refuses a version that is known to be too old."""
    path, (title, _, oldest) = programs.locate(program), _REQUIREMENTS[program]
    if (version := await of(program)) and version < oldest:
        raise HostError(
            f"{path} is {title} {_dotted(version)}, and {_dotted(oldest)} or "
            f"newer is needed; put a newer one first on the agent's PATH, or {programs.USE_BUNDLE}"
        )
    return path
