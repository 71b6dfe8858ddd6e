"""A workload's network namespace, and the user namespace that may own it.

A capability counts only in what its own user namespace owns, and so does mounting /sys. So a
container's network namespace belongs to the user namespace in which the container then runs.
"""

import asyncio
import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from nodemesh.agent.linux import programs
from nodemesh.agent.linux.programs import HostError
from nodemesh.errors import one_line
from nodemesh.protocol.services import CONTAINER_IDS

# Names both a workload's namespace and the host's end of its veth pair. "nm-" is NetworkManager's.
PREFIX = "nmi-"
FOLDER = Path("/run/netns")
_NS_GET_USERNS = 0xB701


def network(key: str) -> Path:
    return FOLDER / (PREFIX + key)


async def add_owned(key: str) -> None:
    """Make the network namespace, and a user namespace with the containers' IDs that owns it."""
    holder = await asyncio.create_subprocess_exec(
        *(programs.locate("unshare"), "--user", "--net", "/bin/sh", "-c", "echo; read line"),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        env={},
    )
    assert holder.stdout is not None
    try:
        if (said := await holder.stdout.readline()) != b"\n":
            raise HostError(one_line(said.decode(errors="replace")))
        for file in ("uid_map", "gid_map"):
            mapping = f"0 {CONTAINER_IDS.start} {len(CONTAINER_IDS)}"
            Path(f"/proc/{holder.pid}/{file}").write_text(mapping)
        await programs.run("ip", "netns", "attach", PREFIX + key, str(holder.pid))
    finally:
        with contextlib.suppress(ProcessLookupError):
            holder.kill()
        await holder.wait()


@contextlib.contextmanager
def owner(key: str) -> Iterator[int | None]:
    """A descriptor of the user namespace that owns the network, or None if that is the host's."""
    with network(key).open("rb") as file:
        descriptor = fcntl.ioctl(file, _NS_GET_USERNS)
    try:
        is_ours = os.fstat(descriptor).st_ino == Path("/proc/self/ns/user").stat().st_ino
        yield None if is_ours else descriptor
    finally:
        os.close(descriptor)
