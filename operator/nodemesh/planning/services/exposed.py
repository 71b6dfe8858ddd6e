"""What services take from users' Secrets, and why they sometimes cannot."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from nodemesh.api.service import EXPOSE_LABEL, NodeServiceSpec
from nodemesh.planning.status.conditions import Problem
from nodemesh.protocol.services import KeyPair, Program

MAX_VALUE_BYTES = 64 * 1024


@dataclass(frozen=True)
class Secret:
    """A Secret. Its data is read only if it has the label."""

    labelled: bool
    data: dict[str, bytes] = field(default_factory=dict, repr=False)
    key_pair: KeyPair | str = field(default="", repr=False)  # Or why it holds none.
    refusal: str | None = None  # Why Kubernetes no longer gives it. The rest was read earlier.


Secrets = Mapping[str, Secret | None]


def secrets_named(spec: NodeServiceSpec) -> set[str]:
    names = {v.value_from.secret_key_ref.name for v in spec.env if v.value_from}
    tls = spec.ingress.tls.secret_name if spec.ingress else None
    return names | {tls} if tls else names


def _unusable(name: str, why: str) -> Problem:
    return Problem("SecretUnavailable", f"the Secret {name} {why}", lasting=False)


def refusal(names: Iterable[str], secrets: Secrets) -> Problem | None:
    for name in sorted(names):
        if (secret := secrets.get(name)) and secret.refusal:
            return _unusable(name, f"cannot be read; let the operator get it: {secret.refusal}")
    return None


def _open(secrets: Secrets, name: str) -> Secret | Problem:
    secret = secrets.get(name)
    if secret is None:
        return _unusable(name, "does not exist in this namespace")
    if not secret.labelled:
        remedy = f"kubectl label secret {name} {EXPOSE_LABEL}=true"
        unlabelled = _unusable(name, f"may not leave Kubernetes; allow it with `{remedy}`")
        return refusal([name], secrets) or unlabelled
    return secret


def _value(secrets: Secrets, name: str, key: str) -> str | Problem:
    secret = _open(secrets, name)
    if isinstance(secret, Problem):
        return secret
    if key not in secret.data:
        return _unusable(name, f"has no key {key}")
    data = secret.data[key]
    text = data.decode(errors="replace")
    if text.encode() != data or "\0" in text or len(data) > MAX_VALUE_BYTES:
        return _unusable(name, f"must hold at most 64 KiB of UTF-8 text in {key}")
    return text


def program(spec: NodeServiceSpec, secrets: Secrets) -> Program | Problem | None:
    environment = {}
    for variable in spec.env:
        source = variable.value_from and variable.value_from.secret_key_ref
        value = _value(secrets, source.name, source.key) if source else variable.value or ""
        if isinstance(value, Problem):
            return value
        environment[variable.name] = value
    return Program(spec.command, environment) if spec.command else None


def key_pair(secrets: Secrets, name: str) -> KeyPair | Problem:
    secret = _open(secrets, name)
    if isinstance(secret, Problem):
        return secret
    if isinstance(secret.key_pair, str):
        return _unusable(
            name, f"needs a certificate in tls.crt and its key in tls.key: {secret.key_pair}"
        )
    return secret.key_pair
