"""Turns a spec, with the Secrets and ConfigMaps that it names, into what a host starts."""

from collections import defaultdict

from nodemesh.api.deployment import HostDeploymentSpec
from nodemesh.api.program import ProgramSpec, ValueSource, VariablesSource, Volume
from nodemesh.api.quantities import bytes_of, millicores_of
from nodemesh.api.service import NodeServiceSpec
from nodemesh.planning.services import exposed
from nodemesh.planning.services.exposed import Secrets, Source
from nodemesh.planning.status.conditions import Problem
from nodemesh.protocol import codec
from nodemesh.protocol.images import Image
from nodemesh.protocol.programs import Limits, Mount, Program, Stop

MAX_VALUE_BYTES = 64 * 1024
# Its host keeps all of it in memory, and in its stored state.
MAX_TAKEN_BYTES = 2 * 1024 * 1024
_LOGIN = ".dockerconfigjson"


class _UnusableError(Exception):
    def __init__(self, problem: Problem) -> None:
        self.problem = problem


def _one_key(value: ValueSource) -> tuple[Source, str]:
    if secret := value.secret_key_ref:
        return Source("Secret", secret.name), secret.key
    assert value.config_map_key_ref
    return Source("ConfigMap", value.config_map_key_ref.name), value.config_map_key_ref.key


def _all_keys(entry: VariablesSource) -> Source:
    if entry.secret_ref:
        return Source("Secret", entry.secret_ref.name)
    assert entry.config_map_ref
    return Source("ConfigMap", entry.config_map_ref.name)


def _files(volume: Volume) -> Source | None:
    if volume.secret:
        return Source("Secret", volume.secret)
    return Source("ConfigMap", volume.config_map) if volume.config_map else None


def variable_sources(spec: ProgramSpec | HostDeploymentSpec) -> set[Source]:
    single = (_one_key(variable.value_from)[0] for variable in spec.env if variable.value_from)
    return {*single, *map(_all_keys, spec.env_from)}


def sources(spec: ProgramSpec) -> set[Source]:
    """Every Secret and ConfigMap that the spec names."""
    ingress = spec.ingress if isinstance(spec, NodeServiceSpec) else None
    secrets = (spec.image_pull_secret, ingress.tls.secret_name if ingress else None)
    return {
        *(Source("Secret", name) for name in secrets if name),
        *variable_sources(spec),
        *filter(None, map(_files, spec.volumes)),
    }


class _Reader:
    """Remembers what was taken, so that a change to any other key outdates no instance."""

    def __init__(self, secrets: Secrets) -> None:
        self._secrets, self._size = secrets, 0
        self.taken: defaultdict[str, dict[str, bytes]] = defaultdict(dict)

    def data(self, source: Source, key: str | None = None) -> dict[str, bytes]:
        found = exposed.read(self._secrets, source)
        if isinstance(found, Problem):
            raise _UnusableError(found)
        if key and key not in found.data:
            raise _UnusableError(source.unusable(f"has no key {key}"))
        data = {key: found.data[key]} if key else found.data
        self._size += sum(map(len, data.values()))
        if self._size > MAX_TAKEN_BYTES:
            excess = "brings the program's settings above 2 MiB; put large files in its image"
            raise _UnusableError(source.unusable(excess))
        self.taken[str(source)] |= data
        return data

    def texts(self, source: Source, key: str | None = None) -> dict[str, str]:
        texts = {}
        for name, value in self.data(source, key).items():
            text = texts[name] = value.decode(errors="replace")
            if text.encode() != value or "\0" in text or len(value) > MAX_VALUE_BYTES:
                raise _UnusableError(
                    source.unusable(f"must hold at most 64 KiB of UTF-8 text in {name}")
                )
        return texts


def _environment(spec: ProgramSpec | HostDeploymentSpec, reader: _Reader) -> dict[str, str]:
    environment = {
        (entry.prefix or "") + name: text
        for entry in spec.env_from
        for name, text in reader.texts(_all_keys(entry)).items()
    }
    for variable in spec.env:
        value = variable.value or ""
        if variable.value_from:
            (value,) = reader.texts(*_one_key(variable.value_from)).values()
        environment[variable.name] = value
    return environment


def variables(spec: HostDeploymentSpec, secrets: Secrets) -> dict[str, str] | Problem:
    try:
        return _environment(spec, _Reader(secrets))
    except _UnusableError as error:
        return error.problem


def _mount(volume: Volume, reader: _Reader) -> Mount:
    path = volume.mount_path.rstrip("/") or "/"
    if source := _files(volume):
        files = reader.data(source, volume.key)
        return Mount(volume.name, path, read_only=True, files=files, single_file=bool(volume.key))
    return Mount(volume.name, path, volume.read_only, host_path=volume.host_path)


def build(
    spec: ProgramSpec, secrets: Secrets, image: str | None = None
) -> Program | Problem | None:
    """`image` is the key of its image in the host's view. An external service has no program."""
    if not (spec.command or spec.image):
        return None
    reader, limits = _Reader(secrets), spec.resources.limits
    try:
        environment = _environment(spec, reader)
        mounts = tuple(_mount(volume, reader) for volume in spec.volumes)
    except _UnusableError as error:
        return error.problem
    command = spec.command or ()
    return Program(
        command if spec.image else (*command, *(spec.args or ())),
        environment,
        image,
        spec.args if spec.image else None,
        spec.user,
        spec.working_dir,
        tuple(sorted({name.removeprefix("CAP_") for name in spec.capabilities})),
        mounts,
        Limits(
            bytes_of(limits.memory) if limits.memory else None,
            millicores_of(limits.cpu) if limits.cpu else None,
            limits.processes,
        ),
        {source: codec.digest(data, 16) for source, data in reader.taken.items()},
    )


def image(spec: ProgramSpec, secrets: Secrets, digest: str | None) -> tuple[Image, Problem | None]:
    """With no login, a host that has the image can still run it."""
    assert spec.image
    if spec.image_pull_secret is None:
        return Image(spec.image, digest), None
    try:
        login = _Reader(secrets).texts(Source("Secret", spec.image_pull_secret), _LOGIN)[_LOGIN]
    except _UnusableError as error:
        return Image(spec.image, digest), error.problem
    return Image(spec.image, digest, login), None


def stop(spec: ProgramSpec) -> Stop:
    signal = spec.stop.signal
    return Stop(signal.value if signal else None, spec.stop.grace_period.total_seconds())
