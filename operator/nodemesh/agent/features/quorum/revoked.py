"""The list of revoked certificates, which etcd reads again for each new connection."""

import contextlib
from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import NameOID

from nodemesh.agent.features.quorum import etcd
from nodemesh.agent.linux import daemons
from nodemesh.files import write_atomically
from nodemesh.pki import certificates
from nodemesh.protocol.holders import QUORUM_NAME, Revoked, quorum_serial

# etcd refuses everyone while it cannot read the list, so that is not kept on a disk that may fill.
_FILE = daemons.RUN_FOLDER / "etcd.crl"


def flags(revoked: Revoked | None) -> list[str]:
    """With --listen-client-http-urls, etcd before 3.5.32 would not check gRPC clients."""
    if revoked is None:
        return []
    options = [f"crl-file={_FILE}"]
    options += [f"cert-allowed-hostname={QUORUM_NAME}"] if revoked.unnamed else []
    return [f"--{side}-{option}" for side in ("client", "peer") for option in options]


def is_ignored(revoked: Revoked | None, pid: int | None) -> bool:
    """An etcd that an earlier release started needs a restart, but only once anything is listed."""
    if pid is None or revoked in (None, Revoked()):
        return False
    with contextlib.suppress(OSError):
        return not set(flags(revoked)) <= set(etcd.running_flags(pid))
    return False


def is_written(revoked: Revoked | None) -> bool:
    if revoked is None:
        return True
    try:
        listed = {entry.serial_number for entry in x509.load_der_x509_crl(_FILE.read_bytes())}
    except (OSError, ValueError):
        return False
    return listed == set(map(quorum_serial, revoked.holders))


def write(revoked: Revoked | None) -> None:
    """etcd checks neither the list's signature nor its dates, so any key may sign it."""
    if revoked is None or is_written(revoked):
        return
    now = datetime.now(UTC)
    entries = [
        x509.RevokedCertificateBuilder(quorum_serial(holder), now).build()
        for holder in revoked.holders
    ]
    issuer = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "nodemesh")])
    builder = x509.CertificateRevocationListBuilder(issuer, now, now, [], entries)
    signed = builder.sign(certificates.new_key(), hashes.SHA256())
    write_atomically(_FILE, signed.public_bytes(Encoding.DER), 0o644)


def remove() -> None:
    _FILE.unlink(missing_ok=True)
