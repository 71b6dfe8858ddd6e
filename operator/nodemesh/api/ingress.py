"""How a NodeService is served on the ingress nodes."""

from enum import StrEnum
from typing import Annotated

from pydantic import Field

from nodemesh.api.base import Model
from nodemesh.api.rules import Rule
from nodemesh.api.values import HostName, Name


class TlsMode(StrEnum):
    NONE = "None"
    INTERNAL = "Internal"
    ACME = "ACME"
    SECRET = "Secret"


class Tls(Model):
    """Where the certificate for the host names comes from."""

    checks = (
        Rule(
            "(self.mode == 'Secret') == has(self.secretName)",
            lambda tls: (tls.mode is TlsMode.SECRET) == (tls.secret_name is not None),
            "secretName and the mode Secret go together",
        ),
    )

    mode: TlsMode = TlsMode.NONE
    """`None` serves plain HTTP. `Internal` uses the cluster's authority."""
    secret_name: HostName | None = None
    """A TLS Secret in this namespace, with the label `nodemesh.io/expose`."""


class Ingress(Model):
    """Serves the service on every ingress node."""

    hosts: Annotated[tuple[HostName, ...], Field(min_length=1, max_length=64)]
    """The host names, in lower case. One that is claimed twice stays with the older service."""
    port: Name | None = None
    """The name of the port that speaks HTTP. The default is the first TCP port."""
    tls: Tls = Tls()
