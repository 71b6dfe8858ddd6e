"""Issues a certificate that a host's view lists, under the names listed there."""

from cryptography import x509

from nodemesh.api.cluster import NodeClusterSpec
from nodemesh.kube.keyring import Keyring
from nodemesh.pki.authority import CLIENT, SERVER, host_names
from nodemesh.pki.certificates import PublicKey, certificate_pem
from nodemesh.planning.core.records import WORKLOAD_AUTHORITY
from nodemesh.protocol.mesh import Subject
from nodemesh.protocol.messages import Issued


def issue(keyring: Keyring, spec: NodeClusterSpec, subject: Subject, key: PublicKey) -> Issued:
    authority, limits = keyring.authorities[subject.authority], spec.certificates
    names = [*host_names(subject.hosts), *map(x509.UniformResourceIdentifier, subject.uris)]
    short = subject.authority == WORKLOAD_AUTHORITY
    lifetime = limits.workload_lifetime if short else limits.quorum_lifetime
    issued = authority.issue(subject.common_name, key, names, [CLIENT, SERVER], lifetime)
    return Issued(certificate_pem(issued), authority.pem)
