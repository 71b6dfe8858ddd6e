"""Knowing which of the gateway's authorities a host trusts.

An agent of any release stores its certificate and the authorities that came with it in one write,
and only then uses them. So the certificate that it connects with proves what is on its disk.
"""

from cryptography import x509
from cryptography.exceptions import InvalidSignature

from nodemesh.pki import certificates
from nodemesh.pki.authority import Authority

_ALSO_TRUSTS = "urn:nodemesh:also-trusts:"


def successor_names(authority: Authority) -> list[x509.GeneralName]:
    """The names that mark a certificate which is handed out together with the next authority."""
    if authority.successor is None:
        return []
    fingerprint = certificates.fingerprint(authority.successor.certificate)
    return [x509.UniformResourceIdentifier(_ALSO_TRUSTS + fingerprint)]


def is_up_to_date(certificate: x509.Certificate, authority: Authority) -> bool:
    """Whether a host's certificate is as this authority would issue it now."""
    try:
        certificate.verify_directly_issued_by(authority.certificate)
    except (ValueError, TypeError, InvalidSignature):
        return False
    names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    marks = [name for name in names if str(name.value).startswith(_ALSO_TRUSTS)]
    return marks == successor_names(authority)
