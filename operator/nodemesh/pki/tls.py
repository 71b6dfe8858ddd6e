"""TLS contexts that trust one authority and nothing else."""

import os
import ssl


def _context(protocol: ssl._SSLMethod, authority_pem: str) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.load_verify_locations(cadata=authority_pem)
    # A supplied authority may itself be an intermediate.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


def client_context(authority_pem: str) -> ssl.SSLContext:
    return _context(ssl.PROTOCOL_TLS_CLIENT, authority_pem)


def server_context(authority_pem: str) -> ssl.SSLContext:
    context = _context(ssl.PROTOCOL_TLS_SERVER, authority_pem)
    context.verify_mode = ssl.CERT_OPTIONAL  # A host that enrolls has no certificate yet.
    context.num_tickets = 0
    return context


def present(context: ssl.SSLContext, certificate_pem: str, key_pem: str) -> None:
    """Use this certificate for new connections. A memfd keeps the key off the disk."""
    with os.fdopen(os.memfd_create("certificate"), "w") as file:
        file.write(key_pem + certificate_pem)
        file.flush()
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
