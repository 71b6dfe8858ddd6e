"""The users' Secrets that services name. They are polled, so that no right to list is needed."""

import base64
from collections import Counter
from collections.abc import Set
from dataclasses import replace
from http import HTTPStatus

from cryptography.hazmat.primitives.asymmetric import ec

from nodemesh.api.base import Key
from nodemesh.api.service import EXPOSE_LABEL
from nodemesh.errors import NodemeshError
from nodemesh.kube.client import SECRETS, Api, ApiError, RefusedError
from nodemesh.pki import certificates
from nodemesh.planning.services.exposed import Secret
from nodemesh.protocol.services import KeyPair

_CURVES = ("secp256r1", "secp384r1", "secp521r1")
# An internal error that comes this often in a row lasts, as when a Secret cannot be decrypted.
_INTERNAL_ERRORS = 8


def _key_pair(data: dict[str, bytes]) -> KeyPair | str:
    chain, key = (
        data.get(name, b"").decode("utf-8-sig", "replace") for name in ("tls.crt", "tls.key")
    )
    try:
        private = certificates.read_key(key)
        if isinstance(private, ec.EllipticCurvePrivateKey) and private.curve.name not in _CURVES:
            return f"Caddy cannot serve the curve {private.curve.name}; use P-256, P-384 or RSA"
        return KeyPair(*certificates.normalize_key_pair(chain, key))
    except NodemeshError as error:
        return str(error)


class SecretCache:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._by_cluster: dict[Key, dict[str, Secret | None]] = {}
        self._errors = Counter[Key]()

    async def of(self, cluster: Key, names: Set[str]) -> dict[str, Secret | None]:
        """Return these, and keep only these for the cluster."""
        known = self._by_cluster.get(cluster, {})
        found = {n: known[n] if n in known else await self._read(cluster.sibling(n)) for n in names}
        self._by_cluster[cluster] = found
        return dict(found)

    def forget(self, cluster: Key) -> None:
        self._by_cluster.pop(cluster, None)

    async def refresh(self, cluster: Key) -> bool:
        """Return whether any changed."""
        known = dict(self._by_cluster.get(cluster, {}))
        fresh = {
            name: await self._read(cluster.sibling(name), last) for name, last in known.items()
        }
        self._by_cluster.get(cluster, {}).update(fresh)
        return fresh != known

    async def _read(self, key: Key, last: Secret | None = None) -> Secret | None:
        """After a lasting refusal, what was last read stays in use."""
        try:
            secret = await self._api.get(SECRETS, key)
        except ApiError as error:
            self._errors[key] += error.status == HTTPStatus.INTERNAL_SERVER_ERROR
            if not isinstance(error, RefusedError) and self._errors[key] < _INTERNAL_ERRORS:
                raise
            return replace(last or Secret(labelled=False), refusal=str(error))
        del self._errors[key]
        if secret is None:
            return None
        if secret["metadata"].get("labels", {}).get(EXPOSE_LABEL) not in ("true", ""):
            return Secret(labelled=False)
        data = {name: base64.b64decode(text) for name, text in secret.get("data", {}).items()}
        return Secret(True, data, _key_pair(data))
