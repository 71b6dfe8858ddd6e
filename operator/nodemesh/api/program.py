"""What a NodeService and a NodeJob both say: the program, its settings, its files and limits."""

import re
from datetime import timedelta
from enum import StrEnum
from typing import Annotated, ClassVar

from pydantic import Field, StrictBool
from pydantic.alias_generators import to_snake

from nodemesh.api.base import GROUP, Model
from nodemesh.api.quantities import Cpu, Memory, bytes_of, millicores_of
from nodemesh.api.rules import KeyedBy, Rule
from nodemesh.api.values import (
    Command,
    Duration,
    HostName,
    ImageName,
    Name,
    PlainPath,
    Text,
    UserName,
    VariableName,
)

EXPOSE_LABEL = f"{GROUP}/expose"

DataKey = Annotated[str, Field(pattern="^[-._a-zA-Z0-9]+$", max_length=253)]
_RESERVED = "^/(dev/?)?$|^/(proc|sys|run/nodemesh)(/|$)"
_MOUNTABLE = Rule(
    f"!self.matches('{_RESERVED}')",
    lambda path: not re.match(_RESERVED, path),
    "must not be / or /dev, nor lie in /proc, /sys or /run/nodemesh",
)
Arguments = Annotated[tuple[Text, ...], Field(max_length=256)]


def _either(one: str, other: str) -> Rule:
    return Rule(
        f"has(self.{one}) != has(self.{other})",
        lambda model: sum(getattr(model, to_snake(f)) is not None for f in (one, other)) == 1,
        f"give either {one} or {other}",
    )


class SecretKey(Model):
    """One key of a Secret in this namespace. The Secret needs the label `nodemesh.io/expose`."""

    name: HostName
    """The Secret."""
    key: DataKey
    """The key in its data."""


class ConfigMapKey(Model):
    """One key of a ConfigMap in this namespace, which needs the label `nodemesh.io/expose`."""

    name: HostName
    """The ConfigMap."""
    key: DataKey
    """The key in its data."""


class ValueSource(Model):
    """Where the value comes from."""

    checks = (_either("secretKeyRef", "configMapKeyRef"),)

    secret_key_ref: SecretKey | None = None
    config_map_key_ref: ConfigMapKey | None = None


class Variable(Model):
    """An environment variable."""

    checks = (
        Rule(
            "!(has(self.value) && has(self.valueFrom))",
            lambda variable: variable.value is None or variable.value_from is None,
            "give either value or valueFrom",
        ),
    )

    name: VariableName
    """Its name."""
    value: Text | None = None
    """Its value, taken literally."""
    value_from: ValueSource | None = None


class Reference(Model):
    """An object in this namespace, with the label `nodemesh.io/expose`."""

    name: HostName
    """Its name."""


class VariablesSource(Model):
    """A Secret or ConfigMap, each of whose keys becomes a variable."""

    checks = (_either("secretRef", "configMapRef"),)

    secret_ref: Reference | None = None
    config_map_ref: Reference | None = None
    prefix: VariableName | None = None
    """Is put before each name."""


class Volume(Model):
    """A folder or file of the program. With no source it is kept on its node until it is deleted
    with `nodemesh volume delete`."""

    checks = (
        Rule(
            "[has(self.configMap), has(self.secret), has(self.hostPath)].filter(x, x).size() <= 1",
            lambda v: sum(map(bool, (v.config_map, v.secret, v.host_path))) <= 1,
            "give at most one of configMap, secret and hostPath",
        ),
        Rule(
            "!has(self.key) || has(self.configMap) || has(self.secret)",
            lambda volume: not volume.key or volume.config_map or volume.secret,
            "key needs configMap or secret",
        ),
    )

    name: Name
    """Names it. A kept volume with another name is another volume."""
    mount_path: Annotated[PlainPath, _MOUNTABLE]
    """Where the program sees it."""
    config_map: HostName | None = None
    """A ConfigMap with the label `nodemesh.io/expose`. Each key is a read-only file."""
    secret: HostName | None = None
    """A Secret with the label `nodemesh.io/expose`. Each key is a read-only file."""
    key: DataKey | None = None
    """Mounts only this key, as the file `mountPath`."""
    host_path: PlainPath | None = None
    """A file or folder of the host, whose agent must run with `--allow host-paths`."""
    read_only: StrictBool = False
    """Keeps the program from writing to it."""

    @property
    def kept(self) -> bool:
        return not (self.config_map or self.secret or self.host_path)


class Signal(StrEnum):
    SIGHUP = "SIGHUP"
    SIGINT = "SIGINT"
    SIGQUIT = "SIGQUIT"
    SIGKILL = "SIGKILL"
    SIGUSR1 = "SIGUSR1"
    SIGUSR2 = "SIGUSR2"
    SIGTERM = "SIGTERM"
    SIGWINCH = "SIGWINCH"


class Stop(Model):
    """How the program is stopped. Its network and firewall rules last until it has ended."""

    signal: Signal | None = None
    """The default is the image's stop signal, or else SIGTERM."""
    grace_period: Duration = timedelta(seconds=10)
    """How long it may take to end before it is killed."""


class Requests(Model):
    """What placement reserves on the node."""

    memory: Memory | None = None
    """As in 256Mi or 2G. The default is the limit, if there is one."""
    cpu: Cpu | None = None
    """Cores, as in 2 or 500m."""


class Limits(Model):
    """What the kernel enforces."""

    memory: Memory | None = None
    """As in 256Mi or 2G. Above this the program is killed, and the status says so."""
    cpu: Cpu | None = None
    """Cores, as in 2 or 500m."""
    processes: Annotated[int, Field(ge=4, le=4_000_000, strict=True)] | None = None
    """How many processes and threads it may have."""


class Resources(Model):
    """Memory, CPU and processes."""

    requests: Requests = Requests()
    limits: Limits = Limits()

    @property
    def requested_bytes(self) -> int:
        return bytes_of(self.requests.memory or self.limits.memory or 0)

    @property
    def requested_millicores(self) -> int:
        return millicores_of(self.requests.cpu or 0)


class ProgramSpec(Model):
    """The fields that say what runs."""

    checks: ClassVar[tuple[Rule, ...]] = (
        Rule(
            "has(self.image) || !(has(self.imagePullSecret) || has(self.user))",
            lambda spec: spec.image or not (spec.image_pull_secret or spec.user),
            "imagePullSecret and user need an image",
        ),
        Rule(
            "!has(self.volumes) || self.volumes.all(a, "
            "self.volumes.exists_one(b, b.mountPath == a.mountPath))",
            lambda spec: len({volume.mount_path for volume in spec.volumes}) == len(spec.volumes),
            "two volumes have the same mountPath",
        ),
    )

    image: ImageName | None = None
    """A container image, by tag or digest. With none, `command` names a program of the hosts."""
    image_pull_secret: HostName | None = None
    """A Secret of the type kubernetes.io/dockerconfigjson, with the label `nodemesh.io/expose`."""
    command: Command | None = None
    """The program and its arguments. No shell reads them. It replaces an image's entrypoint and
    its arguments, as in a Pod."""
    args: Arguments | None = None
    """Arguments that follow `command`, or that replace the image's."""
    user: UserName | None = None
    """USER or USER:GROUP in the image, by name or number. The default is the image's."""
    working_dir: PlainPath | None = None
    """The default is the image's, or /tmp for a program of the host."""
    env: Annotated[tuple[Variable, ...], Field(max_length=128), KeyedBy("name")] = ()
    """The program's environment."""
    env_from: Annotated[tuple[VariablesSource, ...], Field(max_length=16)] = ()
    """More variables. A later entry overrides an earlier one, and `env` overrides all."""
    capabilities: Annotated[
        tuple[Annotated[str, Field(pattern="^[A-Z][A-Z_]*$", max_length=32)], ...],
        Field(max_length=41),
    ] = ()
    """Added Linux capabilities, as in NET_RAW. The host needs `--allow capabilities`."""
    volumes: Annotated[tuple[Volume, ...], Field(max_length=32), KeyedBy("name")] = ()
    """Kept volumes, and files from ConfigMaps, Secrets and the host."""
    resources: Resources = Resources()
    stop: Stop = Stop()

    @property
    def kept_volumes(self) -> tuple[str, ...]:
        return tuple(volume.name for volume in self.volumes if volume.kept)
