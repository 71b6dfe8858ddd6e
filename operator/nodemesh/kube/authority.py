"""The gateway's authority: its Secret, and the ConfigMaps that show it to users."""

import base64
from dataclasses import replace

from nodemesh.api.base import GROUP, Key
from nodemesh.errors import NodemeshError
from nodemesh.kube.client import CONFIG_MAPS, SECRETS, Api, Body, ConflictError
from nodemesh.kube.records import RECORD_LABEL
from nodemesh.pki import certificates
from nodemesh.pki.authority import PUBLIC_CONFIG_MAP, Authority
from nodemesh.protocol import codec
from nodemesh.protocol.codec import Value

GENERATED_SECRET = "nodemesh-authority"
_CERTIFICATE, _URL = "ca.crt", "url"
_FORMER_ANNOTATION, _MAX_FORMER = f"{GROUP}/former-authorities", 1000
FORMAT_VERSION = 1
# It names hosts, so it is not a part of the ConfigMap that every user may read.
_PROGRESS_CONFIG_MAP, _PROGRESS = "nodemesh-gateway-rotation", "progress.json"


class Progress(Value):
    """Which authorities the operator uses, and which hosts a rotation still waits for."""

    version: int
    supplied: str | None  # The Secret's name, if it is the user's own.
    in_use: str  # As `digest` gives it.
    problem: str | None = None  # Why the operator does not use what the Secret holds.
    # Hosts as NAMESPACE/NAME. Those past a limit are only counted.
    connected: tuple[str, ...] = ()
    offline: tuple[str, ...] = ()
    unlisted: int = 0


def digest(authority: Authority) -> str:
    return codec.digest([authority.trusted, authority.offered], 16)


def _pair(data: dict[str, str], name: str) -> Authority:
    pems = (base64.b64decode(data.get(f"{name}.{part}", "")) for part in ("crt", "key"))
    return Authority.read(*(pem.decode(errors="replace") for pem in pems))


def _optional_pair(data: dict[str, str], name: str) -> Authority | None:
    return _pair(data, name) if f"{name}.crt" in data else None


def read(secret: Body | None, key: Key) -> Authority:
    if secret is None:
        raise NodemeshError(f"the authority Secret {key} is missing; restore it from a backup")
    data = secret.get("data", {})
    try:
        previous, following = _optional_pair(data, "previous"), _optional_pair(data, "next")
        return replace(_pair(data, "tls"), predecessor=previous, successor=following)
    except NodemeshError as error:
        raise NodemeshError(
            f"the authority Secret {key} is unusable: {error}; put a CA certificate in tls.crt "
            "and its key in tls.key, and likewise any previous.* or next.*"
        ) from None


def secret_data(authority: Authority) -> dict[str, str]:
    pairs = {"tls": authority, "previous": authority.predecessor, "next": authority.successor}
    return {
        f"{name}.{part}": base64.b64encode(pem.encode()).decode()
        for name, pair in pairs.items()
        if pair
        for part, pem in (("crt", pair.pem), ("key", certificates.key_pem(pair.key)))
    }


def _former(secret: Body) -> list[str]:
    return str(secret["metadata"].get("annotations", {}).get(_FORMER_ANNOTATION, "")).split()


def _signer_digest(secret: Body) -> str:
    return codec.digest(secret.get("data", {}).get("tls.crt"), 16)


def rewritten(secret: Body, authority: Authority) -> Body:
    """The Secret with this authority. It remembers those before it, for `has_replaced`."""
    former = " ".join([*_former(secret), _signer_digest(secret)][-_MAX_FORMER:])
    annotations = secret["metadata"].get("annotations", {}) | {_FORMER_ANNOTATION: former}
    metadata = secret["metadata"] | ({"annotations": annotations} if authority.predecessor else {})
    return secret | {"metadata": metadata, "data": secret_data(authority)}


def has_replaced(secret: Body, earlier: Body) -> bool:
    """Whether rotations led from the authority in `earlier` to that in `secret`."""
    return _signer_digest(earlier) in _former(secret)


async def load(api: Api, supplied: str | None) -> Authority:
    """Read the authority. Only on a first start, and when none is supplied, make one."""
    key = Key(api.namespace, supplied or GENERATED_SECRET)
    secret = await api.get(SECRETS, key)
    if secret is None and supplied:
        raise NodemeshError(
            f"the authority Secret {key} does not exist; create it, or drop --authority-secret"
        )
    return read(secret or await _generate(api, key), key)


async def _generate(api: Api, key: Key) -> Body:
    async for _ in api.list(CONFIG_MAPS, api.namespace, labelSelector=f"{RECORD_LABEL}=node"):
        raise NodemeshError(
            f"the authority Secret {key} is missing, and a new one would strand every enrolled "
            "host; restore it from a backup, or name yours with --authority-secret"
        )
    data = secret_data(Authority.create("nodemesh gateway"))
    body = {"metadata": key._asdict(), "type": "kubernetes.io/tls", "data": data}
    try:
        return await api.create(SECRETS, body)
    except ConflictError:  # The other replica created it first.
        return await api.request("GET", SECRETS.item(key))


async def publish(api: Api, authority: Authority, url: str | None) -> None:
    await _show(
        api, PUBLIC_CONFIG_MAP, {_CERTIFICATE: authority.pem} | ({_URL: url} if url else {})
    )


async def publish_progress(api: Api, progress: Progress) -> None:
    await _show(api, _PROGRESS_CONFIG_MAP, {_PROGRESS: codec.encode(progress).decode()})


async def _show(api: Api, name: str, data: dict[str, str]) -> None:
    key = Key(api.namespace, name)
    current = await api.get(CONFIG_MAPS, key) or {"metadata": key._asdict()}
    if current.get("data") != data:
        await api.save(CONFIG_MAPS, current | {"data": data})


async def published_progress(api: Api) -> Progress:
    found = await api.get(CONFIG_MAPS, Key(api.namespace, _PROGRESS_CONFIG_MAP))
    if found is None:
        raise NodemeshError(
            f"no operator of this release has run in the namespace {api.namespace}; "
            "start or upgrade it, or pass --operator-namespace"
        )
    return codec.decode_stored(found.get("data", {}).get(_PROGRESS, ""), Progress, FORMAT_VERSION)


async def published(api: Api, operator_namespace: str) -> tuple[str, str | None]:
    """Return the authority's certificate, and the gateway's URL if the operator knows it."""
    found = await api.get(CONFIG_MAPS, Key(operator_namespace, PUBLIC_CONFIG_MAP))
    if found is None:
        raise NodemeshError(
            f"no operator has run in the namespace {operator_namespace}; "
            "start it, or pass --operator-namespace"
        )
    data = found.get("data", {})
    return str(data.get(_CERTIFICATE)), data.get(_URL)
