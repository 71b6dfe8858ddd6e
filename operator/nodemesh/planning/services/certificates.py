"""The certificates that hosts are told to obtain."""

from collections.abc import Collection

from nodemesh.planning.core.views import Views
from nodemesh.protocol import steps
from nodemesh.protocol.mesh import Subject


def certify(views: Views, name: str, subject: Subject, nodes: Collection[str]) -> None:
    """Have each of these hosts obtain a certificate, for a key that it makes itself."""
    views.add(f"private/certificates/{name}", subject, nodes)
    views.require(steps.CERTIFICATES, "CertificatesReady", nodes)
