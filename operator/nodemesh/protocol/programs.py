"""What a host needs to start a program, whether it is a service's instance or a job's run."""

from nodemesh.protocol.codec import Value
from nodemesh.protocol.values import FileName, ImageKey, Name, Variable, Word

# The default grace period between the stop signal and SIGKILL.
STOP_SECONDS = 10


class Mount(Value):
    """With neither `files` nor `host_path`, it is a kept volume of the workload's service."""

    name: Name
    path: str
    read_only: bool = False
    files: dict[FileName, bytes] | None = None
    single_file: bool = False  # `path` is the one entry of `files`, and no folder.
    host_path: str | None = None

    @property
    def kept(self) -> bool:
        return self.files is None and self.host_path is None


class Limits(Value):
    memory: int | None = None  # In bytes.
    millicores: int | None = None
    processes: int | None = None


class Stop(Value):
    signal: Word | None = None  # The image's, or else SIGTERM.
    seconds: float = STOP_SECONDS


class Program(Value):
    """An agent whose step `instances` has version 1 reads only the first two fields."""

    command: tuple[str, ...]  # The image's entrypoint, if empty.
    environment: dict[Variable, str] = {}
    image: ImageKey | None = None  # One of the host's `private.images`.
    arguments: tuple[str, ...] | None = None  # For an image. A host program's are in `command`.
    user: str | None = None
    working_folder: str | None = None
    capabilities: tuple[Word, ...] = ()
    mounts: tuple[Mount, ...] = ()
    limits: Limits = Limits()
    # A digest of what it takes from each Secret and ConfigMap, as in "Secret db".
    sources: dict[str, Word] = {}
