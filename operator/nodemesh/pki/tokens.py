"""Join tokens, and the Secrets that hold their hashes."""

import base64
import hashlib
import hmac
import re
import secrets
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, Self

from nodemesh.errors import NodemeshError
from nodemesh.pki import certificates

SECRET_TYPE = "nodemesh.io/join-token"
MAX_USES = 2000  # Every use is recorded, and all of a token's must fit into one ConfigMap.
_FORMAT = "1"
_LABEL = "[a-z0-9](?:[-a-z0-9]{0,61}[a-z0-9])?"
_NODE_NAME = rf"(?=.{{1,63}}$){_LABEL}(\.{_LABEL})*"
_TOKEN = re.compile(rf"nodemesh1\.({_LABEL})\.([0-9a-f]{{12}})\.([0-9a-f]{{48}})\.([0-9a-f]{{64}})")


def secret_name(token_id: str) -> str:
    return f"nodemesh-token-{token_id}"


@dataclass(frozen=True)
class Token:
    namespace: str
    id: str
    secret: str = field(repr=False)
    authority: str  # The fingerprint of the gateway's authority.

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _TOKEN.fullmatch(text.strip())
        if match is None:
            raise NodemeshError(
                "this is not a whole join token; make one with `nodemesh token create`"
            )
        return cls(*match.groups())

    def reveal(self) -> str:
        return f"nodemesh1.{self.namespace}.{self.id}.{self.secret}.{self.authority}"

    @property
    def hash(self) -> str:
        """The hash covers the namespace, so a copy of the Secret is useless in any other."""
        return hashlib.sha256(self.reveal().encode()).hexdigest()


@dataclass(frozen=True)
class ClusterTarget:
    """What a cluster token allows: this many hosts become new Nodes, by these enrollment rules."""

    cluster: str
    rules: tuple[str, ...]
    uses: int = 1


def _check(target: str | ClusterTarget) -> None:
    if isinstance(target, str):
        names = [(target, "Node")]
    else:
        names = [(target.cluster, "NodeCluster"), *((rule, "rule") for rule in target.rules)]
        if not 1 <= target.uses <= MAX_USES:
            raise NodemeshError(f"a token has from 1 to {MAX_USES} uses; make several for more")
    for name, kind in names:
        if not re.fullmatch(_NODE_NAME, name):
            raise NodemeshError(
                f"{name!r} cannot name a {kind}; use up to 63 lower-case letters, digits, "
                "'-' and '.'"
            )


def _target(fields: dict[str, str]) -> str | ClusterTarget:
    if "cluster" not in fields:
        return fields["node"]
    return ClusterTarget(fields["cluster"], tuple(fields["rules"].split(",")), int(fields["uses"]))


@dataclass(frozen=True)
class Grant:
    """What a token's Secret says: whom the token enrolls, and until when."""

    hash: str
    target: str | ClusterTarget  # A string is the name of the one Node that it enrolls.
    expires: datetime

    def admits(self, token: Token) -> bool:
        return hmac.compare_digest(self.hash.encode(), token.hash.encode())

    def secret(self, token: Token) -> dict[str, Any]:
        fields, target = {"version": _FORMAT, "hash": self.hash}, self.target
        if isinstance(target, str):
            fields["node"] = target
        else:
            rules = ",".join(target.rules)
            fields.update(cluster=target.cluster, rules=rules, uses=str(target.uses))
        fields["expires"] = self.expires.isoformat(timespec="seconds")
        return {
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": secret_name(token.id), "namespace": token.namespace},
            "type": SECRET_TYPE,
            "stringData": fields,
        }

    @classmethod
    def from_secret(cls, secret: dict[str, Any]) -> Self:
        name = secret["metadata"]["name"]
        try:
            fields = {key: base64.b64decode(text).decode() for key, text in secret["data"].items()}
            grant = cls(fields["hash"], _target(fields), datetime.fromisoformat(fields["expires"]))
            _check(grant.target)
            usable = bool(fields["version"] == _FORMAT and grant.expires.tzinfo)
        except (KeyError, ValueError, NodemeshError):
            usable = False
        if not usable or secret["type"] != SECRET_TYPE:
            raise NodemeshError(f"the Secret {name} was not made by `nodemesh token create`")
        return grant


def create(
    authority_pem: str, namespace: str, target: str | ClusterTarget, lifetime: timedelta
) -> tuple[Token, dict[str, Any]]:
    """Return a new token, and the Secret that makes it valid."""
    _check(target)
    if not re.fullmatch(_LABEL, namespace):
        raise NodemeshError(f"{namespace!r} cannot name a namespace")
    authority = certificates.fingerprint(certificates.read_certificate(authority_pem))
    token = Token(namespace, secrets.token_hex(6), secrets.token_hex(24), authority)
    return token, Grant(token.hash, target, datetime.now(UTC) + lifetime).secret(token)
