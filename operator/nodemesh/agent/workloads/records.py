"""What the agent notes about each process that it starts, so that its next run can adopt it."""

import asyncio
import contextlib
import os
from typing import Any, Literal

from msgspec.structs import replace

from nodemesh import procfs
from nodemesh.agent.linux import daemons, versioned_files
from nodemesh.protocol.codec import Value
from nodemesh.protocol.programs import Stop

FORMAT_VERSION = 1
FOLDER = daemons.RUN_FOLDER / "workloads"
INSTANCE, JOB = "instance-", "job-"


class Pid(Value):
    """A process, which a later one with the same number is not taken for."""

    number: int
    birth: str

    @classmethod
    def of(cls, number: int) -> "Pid":
        return cls(number, procfs.identity(number) or "")

    @property
    def alive(self) -> bool:
        return procfs.identity(self.number) == self.birth

    async def ended(self) -> None:
        loop, event = asyncio.get_running_loop(), asyncio.Event()
        try:
            descriptor = os.pidfd_open(self.number)
        except OSError:
            if self.alive:
                raise
            return
        try:
            if self.alive:
                loop.add_reader(descriptor, event.set)
                await event.wait()
        finally:
            loop.remove_reader(descriptor)
            os.close(descriptor)

    def send(self, signal: int) -> None:
        if self.alive:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.number, signal)


class Exit(Value):
    status: int | None  # As a shell gives it, so 128 and the number for a signal.
    out_of_memory: bool
    reason: str


class Record(Value):
    version: int
    service: str
    stop: Stop
    default_signal: int
    engine: Literal["crun", "podman", "unshare"]
    command: str = ""  # The name of its program, for messages.
    network: int = 0  # The inode of its network namespace.
    logger: Pid | None = None
    log_start: str | None = None  # The cursor at which this start's output begins.
    cgroup: str | None = None
    memory_limit: int | None = None
    sources: dict[str, str] = {}
    unkept: tuple[str, ...] = ()  # Its image's volumes that nothing is mounted at.
    launcher: Pid | None = None  # Podman, or conmon.
    # These two are known once the launch is over.
    init: Pid | None = None
    conmon: Pid | None = None
    launched: bool = False
    was_healthy: bool = False
    stop_began: float | None = None  # By the monotonic clock, which lasts as long as this file.
    memory_kills: int = 0  # By its cgroup's count when it ended.
    exit: Exit | None = None
    out_of_memory_kills: int = 0  # Over all of its starts.


# Whoever asks in this agent sees the same record, with no file read for each health check.
_known: dict[str, Record] = {}


def names() -> set[str]:
    return {folder.name for folder in FOLDER.glob("*")}


def read(name: str) -> Record | None:
    if name not in _known:
        file, loss = FOLDER / name / "process.json", f"{name} is started anew"
        if record := versioned_files.salvage(file, Record, FORMAT_VERSION, loss):
            _known[name] = record
    return _known.get(name)


def write(name: str, record: Record) -> None:
    versioned_files.write(FOLDER / name / "process.json", record)
    _known[name] = record


def update(name: str, **changes: Any) -> None:
    """It cannot fail, since a full /run must not keep a program from being stopped."""
    if record := read(name):
        _known[name] = replace(record, **changes)
        with contextlib.suppress(OSError):
            write(name, _known[name])


def forget(name: str) -> None:
    _known.pop(name, None)
