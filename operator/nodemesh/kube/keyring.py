"""A cluster's own keys: one Secret in the operator's namespace for each mesh."""

import base64
import contextlib
import logging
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

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_FILE = "keyring.json"
_OWNER_ANNOTATION = f"{GROUP}/cluster"


class _Stored(Value):
    version: int
    gossip_key: str
    authorities: dict[str, KeyPair]


@dataclass(frozen=True)
class Keyring:
    gossip_key: str = field(repr=False)
    authorities: dict[str, Authority]
    cluster: str | None
    text: str = field(repr=False)  # As its Secret holds it.


def _generate(cluster: Key) -> str:
    made = {name: Authority.create(f"nodemesh {name} {cluster.name}"[:64]) for name in AUTHORITIES}
    pairs = {name: KeyPair(a.pem, certificates.key_pem(a.key)) for name, a in made.items()}
    gossip_key = base64.b64encode(secrets.token_bytes(32)).decode()
    return codec.encode(_Stored(FORMAT_VERSION, gossip_key, pairs)).decode()


def _read(secret: Body) -> Keyring:
    metadata, data = secret["metadata"], base64.b64decode(secret.get("data", {}).get(_FILE, ""))
    try:
        stored = codec.decode_stored(data, _Stored, FORMAT_VERSION)
        pairs = stored.authorities.items()
        authorities = {name: Authority.read(pair.certificate, pair.key) for name, pair in pairs}
    except NodemeshError as error:
        raise NodemeshError(f"cannot read the Secret {metadata['name']}: {error}") from None
    owner = metadata.get("annotations", {}).get(_OWNER_ANNOTATION)
    return Keyring(stored.gossip_key, authorities, owner, data.decode())


class Keyrings:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._known: dict[str, Keyring] = {}

    def __getitem__(self, mesh_id: str) -> Keyring:
        return self._known[mesh_id]

    async def open(self, cluster: Key, mesh_id: str, *, in_use: bool) -> Keyring:
        """Keys are made only for a mesh that no host has been given yet."""
        location = self._location(mesh_id)
        if mesh_id not in self._known:
            secret = await self._api.get(SECRETS, location)
            if secret is None and in_use:
                raise NodemeshError(
                    f"the Secret {location} with this cluster's keys is missing; restore it from "
                    "a backup, or delete the NodeCluster and create it again for a new mesh"
                )
            secret = secret or await self._create(mesh_id, str(cluster), _generate(cluster))
            self._known[mesh_id] = _read(secret)
        # A rebuilt record may have its mesh ID from a status, which must not open others' keys.
        if self._known[mesh_id].cluster not in (None, str(cluster)):
            raise NodemeshError(f"the Secret {location} holds another cluster's keys")
        return self._known[mesh_id]

    async def repair(self) -> None:
        """Write each Secret again that was deleted since it was opened."""
        for mesh_id, keyring in list(self._known.items()):
            location = self._location(mesh_id)
            if await self._api.get(SECRETS, location) is None and mesh_id in self._known:
                log.warning("the Secret %s was deleted, and is written again", location)
                await self._create(mesh_id, keyring.cluster, keyring.text)

    async def discard(self, mesh_id: str) -> None:
        self._known.pop(mesh_id, None)
        with contextlib.suppress(NotFoundError):
            await self._api.delete(SECRETS, self._location(mesh_id))

    async def _create(self, mesh_id: str, cluster: str | None, text: str) -> Body:
        owner = {_OWNER_ANNOTATION: cluster} if cluster else {}
        metadata = {**self._location(mesh_id)._asdict(), "annotations": owner}
        body = {"metadata": metadata, "type": f"{GROUP}/keyring", "stringData": {_FILE: text}}
        return await self._api.create(SECRETS, body)

    def _location(self, mesh_id: str) -> Key:
        return Key(self._api.namespace, f"keyring.{mesh_id}")
