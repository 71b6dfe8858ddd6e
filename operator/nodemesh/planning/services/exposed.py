"""Users' Secrets and ConfigMaps, and why a host sometimes cannot be given one."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from nodemesh.api.program import EXPOSE_LABEL
from nodemesh.planning.status.conditions import Problem
from nodemesh.protocol.services import KeyPair


class Source(NamedTuple):
    kind: Literal["Secret", "ConfigMap"]
    name: str

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"

    def unusable(self, why: str) -> Problem:
        return Problem(f"{self.kind}Unavailable", f"the {self} {why}", lasting=False)


@dataclass(frozen=True)
class Exposed:
    """A Secret or a ConfigMap. Its data is read only if it has the label."""

    labelled: bool
    data: dict[str, bytes] = field(default_factory=dict, repr=False)
    key_pair: KeyPair | str = field(default="", repr=False)  # Or why it holds none.
    refusal: str | None = None  # Why Kubernetes no longer gives it. The rest was read earlier.


# A ConfigMap is treated as a Secret is. None stands for an object that does not exist.
Secrets = Mapping[Source, Exposed | None]


def refusal(sources: Iterable[Source], secrets: Secrets) -> Problem | None:
    for source in sorted(sources):
        if (found := secrets.get(source)) and found.refusal:
            return source.unusable(f"cannot be read; let the operator get it: {found.refusal}")
    return None


def read(secrets: Secrets, source: Source) -> Exposed | Problem:
    found = secrets.get(source)
    if found is None:
        return source.unusable("does not exist in this namespace")
    if not found.labelled:
        remedy = f"kubectl label {source.kind.lower()} {source.name} {EXPOSE_LABEL}=true"
        unlabelled = source.unusable(f"may not leave Kubernetes; allow it with `{remedy}`")
        return refusal([source], secrets) or unlabelled
    return found


def key_pair(secrets: Secrets, name: str) -> KeyPair | Problem:
    source = Source("Secret", name)
    secret = read(secrets, source)
    if isinstance(secret, Problem):
        return secret
    if isinstance(secret.key_pair, str):
        return source.unusable(
            f"needs a certificate in tls.crt and its key in tls.key: {secret.key_pair}"
        )
    return secret.key_pair
