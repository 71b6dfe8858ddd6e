"""Keys, signing requests and certificates: making, encoding and reading them."""

import hashlib
from datetime import datetime, timedelta

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from nodemesh.errors import NodemeshError

PrivateKey = ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey
PublicKey = ec.EllipticCurvePublicKey | rsa.RSAPublicKey

# Certificates start this long before they are issued, for hosts whose clocks are behind.
BACKDATE = timedelta(hours=1)
_NODE_SCHEME = "nodemesh://"


def new_key() -> PrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def key_pem(key: PrivateKey) -> str:
    form = serialization.PrivateFormat.TraditionalOpenSSL
    return key.private_bytes(Encoding.PEM, form, serialization.NoEncryption()).decode()


def read_key(pem: str) -> PrivateKey:
    try:
        key = serialization.load_pem_private_key(pem.encode(), password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise NodemeshError("the key is not an unencrypted private key in PEM") from None
    if not isinstance(key, PrivateKey):
        raise NodemeshError("the key is neither ECDSA nor RSA")
    return key


def certificate_pem(certificate: x509.Certificate) -> str:
    return certificate.public_bytes(Encoding.PEM).decode()


def read_certificate(pem: str) -> x509.Certificate:
    try:
        return x509.load_pem_x509_certificate(pem.encode())
    except (ValueError, x509.InvalidVersion):
        raise NodemeshError("the certificate is not in PEM") from None


def normalize_key_pair(chain_pem: str, key_text: str) -> tuple[str, str]:
    """Check a user's certificate chain and key, and return them as PEM with no other text."""
    try:
        chain = x509.load_pem_x509_certificates(chain_pem.encode())
        certified = fingerprint(chain[0])
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
        raise NodemeshError("the certificate is not in PEM, or is of an unknown kind") from None
    key = read_key(key_text)
    if certified != fingerprint(key.public_key()):
        raise NodemeshError("the key does not belong to the first certificate")
    return "".join(map(certificate_pem, chain)), key_pem(key)


def signing_request(key: PrivateKey) -> str:
    """Make a CSR with an empty subject, since the operator chooses every name."""
    request = x509.CertificateSigningRequestBuilder().subject_name(x509.Name([]))
    return request.sign(key, hashes.SHA256()).public_bytes(Encoding.PEM).decode()


def requested_key(pem: str) -> PublicKey:
    """Return the public key of a CSR, after checking that its private key signed the CSR."""
    try:
        request = x509.load_pem_x509_csr(pem.encode())
        key = request.public_key()
        proved = request.is_signature_valid
    except (ValueError, UnsupportedAlgorithm):
        raise NodemeshError("the signing request is malformed") from None
    if not proved or not isinstance(key, ec.EllipticCurvePublicKey):
        raise NodemeshError("the signing request must be signed by its own ECDSA key")
    return key


def fingerprint(holder: x509.Certificate | PublicKey) -> str:
    """Identify a key. A certificate that is reissued for the same key keeps its fingerprint."""
    key = holder.public_key() if isinstance(holder, x509.Certificate) else holder
    encoded = key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    return hashlib.sha256(encoded).hexdigest()


def renewal_time(certificate: x509.Certificate) -> datetime:
    """Renew after a third of the lifetime, so that a host may be offline for two thirds."""
    issued = certificate.not_valid_before_utc + BACKDATE
    return issued + (certificate.not_valid_after_utc - issued) / 3


def node_uri(namespace: str, node: str) -> x509.GeneralName:
    return x509.UniformResourceIdentifier(f"{_NODE_SCHEME}{namespace}/{node}")


def named_node(certificate: x509.Certificate) -> tuple[str, str]:
    """Return the namespace and name of the node that a certificate was issued to."""
    for extension in certificate.extensions:
        if isinstance(extension.value, x509.SubjectAlternativeName):
            for uri in extension.value.get_values_for_type(x509.UniformResourceIdentifier):
                if uri.startswith(_NODE_SCHEME):
                    namespace, _, node = uri.removeprefix(_NODE_SCHEME).partition("/")
                    return namespace, node
    raise NodemeshError("the certificate names no node")
