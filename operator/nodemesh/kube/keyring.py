"""A cluster's own keys: one Secret in the operator's namespace for each mesh."""

import base64
import contextlib
import secrets
from dataclasses import dataclass, field

from nodemesh.api.base import GROUP, Key
from nodemesh.errors import NodemeshError
from nodemesh.kube.client import SECRETS, Api, Body, NotFoundError
from nodemesh.pki import certificates
from nodemesh.pki.authority import Authority
from nodemesh.planning.core.records import AUTHORITIES
from nodemesh.protocol import codec
from nodemesh.protocol.codec import Value
from nodemesh.protocol.services import KeyPair

FORMAT_VERSION = 1
_FILE = "keyring.json"


class _Stored(Value):
    version: int
    gossip_key: str
    authorities: dict[str, KeyPair]


@dataclass(frozen=True)
class Keyring:
    gossip_key: str = field(repr=False)
    authorities: dict[str, Authority]


def _generate(cluster: Key) -> str:
    made = {name: Authority.create(f"nodemesh {name} {cluster.name}"[:64]) for name in AUTHORITIES}
    pairs = {name: KeyPair(a.pem, certificates.key_pem(a.key)) for name, a in made.items()}
    gossip_key = base64.b64encode(secrets.token_bytes(32)).decode()
    return codec.encode(_Stored(FORMAT_VERSION, gossip_key, pairs)).decode()


def _read(secret: Body) -> Keyring:
    try:
        data = base64.b64decode(secret.get("data", {}).get(_FILE, ""))
        stored = codec.decode_stored(data, _Stored, FORMAT_VERSION)
        pairs = stored.authorities.items()
        return Keyring(
            stored.gossip_key, {n: Authority.read(p.certificate, p.key) for n, p in pairs}
        )
    except NodemeshError as error:
        name = secret["metadata"]["name"]
        raise NodemeshError(f"cannot read the Secret {name}: {error}") from None


class Keyrings:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._known: dict[str, Keyring] = {}

    def __getitem__(self, mesh_id: str) -> Keyring:
        return self._known[mesh_id]

    async def open(self, cluster: Key, mesh_id: str, *, in_use: bool) -> Keyring:
        """Keys are made only for a mesh that no host has been given yet."""
        if mesh_id not in self._known:
            location = self._location(mesh_id)
            secret = await self._api.get(SECRETS, location)
            if secret is None and in_use:
                raise NodemeshError(
                    f"the Secret {location} with this cluster's keys is missing; "
                    "restore it from a backup"
                )
            if secret is None:
                metadata = {**location._asdict(), "annotations": {f"{GROUP}/cluster": str(cluster)}}
                body = {"metadata": metadata, "stringData": {_FILE: _generate(cluster)}}
                secret = await self._api.create(SECRETS, body | {"type": f"{GROUP}/keyring"})
            self._known[mesh_id] = _read(secret)
        return self._known[mesh_id]

    async def discard(self, mesh_id: str) -> None:
        self._known.pop(mesh_id, None)
        with contextlib.suppress(NotFoundError):
            await self._api.delete(SECRETS, self._location(mesh_id))

    def _location(self, mesh_id: str) -> Key:
        return Key(self._api.namespace, f"keyring.{mesh_id}")
