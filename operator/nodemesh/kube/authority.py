"""The gateway's authority: its Secret, and the ConfigMap that shows its certificate to users."""

import base64
from dataclasses import replace

from nodemesh.api.base import Key
from nodemesh.errors import NodemeshError
from nodemesh.kube.client import CONFIG_MAPS, SECRETS, Api, Body, ConflictError
from nodemesh.kube.records import RECORD_LABEL
from nodemesh.pki import certificates
from nodemesh.pki.authority import PUBLIC_CONFIG_MAP, Authority

GENERATED_SECRET = "nodemesh-authority"
_CERTIFICATE, _URL = "ca.crt", "url"


def _pair(data: dict[str, str], name: str) -> Authority:
    pems = (base64.b64decode(data.get(f"{name}.{part}", "")) for part in ("crt", "key"))
    return Authority.read(*(pem.decode(errors="replace") for pem in pems))


async def load(api: Api, supplied: str | None) -> Authority:
    """Read the authority. Only on a first start, and when none is supplied, make one."""
    key = Key(api.namespace, supplied or GENERATED_SECRET)
    secret = await api.get(SECRETS, key)
    if secret is None and supplied:
        raise NodemeshError(
            f"the authority Secret {key} does not exist; create it, or drop --authority-secret"
        )
    secret = secret or await _generate(api, key)
    data = secret.get("data", {})
    try:
        previous = _pair(data, "previous") if "previous.crt" in data else None
        return replace(_pair(data, "tls"), predecessor=previous)
    except NodemeshError as error:
        raise NodemeshError(
            f"the authority Secret {key} is unusable: {error}; "
            "put a CA certificate in tls.crt and its key in tls.key, and likewise any previous.*"
        ) from None


async def _generate(api: Api, key: Key) -> Body:
    async for _ in api.list(CONFIG_MAPS, api.namespace, labelSelector=f"{RECORD_LABEL}=node"):
        raise NodemeshError(
            f"the authority Secret {key} is missing, and a new one would strand every enrolled "
            "host; restore it from a backup, or name yours with --authority-secret"
        )
    authority = Authority.create("nodemesh gateway")
    pems = {"tls.crt": authority.pem, "tls.key": certificates.key_pem(authority.key)}
    body = {"metadata": key._asdict(), "type": "kubernetes.io/tls", "stringData": pems}
    try:
        return await api.create(SECRETS, body)
    except ConflictError:  # The other replica created it first.
        return await api.request("GET", SECRETS.item(key))


async def publish(api: Api, authority: Authority, url: str | None) -> None:
    key = Key(api.namespace, PUBLIC_CONFIG_MAP)
    data = {_CERTIFICATE: authority.pem} | ({_URL: url} if url else {})
    current = await api.get(CONFIG_MAPS, key) or {"metadata": key._asdict()}
    if current.get("data") != data:
        await api.save(CONFIG_MAPS, current | {"data": data})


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
