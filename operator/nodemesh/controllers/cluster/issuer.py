"""Issues the certificates that a host's private part lists, under the names listed there."""

from cryptography import x509

from nodemesh.api.base import Key
from nodemesh.controllers.runtime.world import World
from nodemesh.errors import NodemeshError
from nodemesh.pki import certificates
from nodemesh.pki.authority import CLIENT, SERVER, host_names
from nodemesh.planning.core.records import WORKLOAD_AUTHORITY
from nodemesh.protocol.messages import Issued


def certify(world: World, node: Key, name: str, key: certificates.PublicKey) -> Issued:
    cluster, session = world.records.nodes[node].cluster, world.session(node)
    plan = world.plans.get(node.sibling(cluster)) if cluster else None
    # The revision that a host is applying may already have a successor.
    offered = session.offered if session else {}
    subject = (offered | plan.desired.private(node.name).certificates).get(name) if plan else None
    if plan is None or subject is None:
        raise NodemeshError(f"{node} has no use for the certificate {name}")
    authority = world.keyrings[plan.desired.position.mesh_id].authorities[subject.authority]
    names = [*host_names(subject.hosts), *map(x509.UniformResourceIdentifier, subject.uris)]
    limits = plan.spec.certificates
    short = subject.authority == WORKLOAD_AUTHORITY
    lifetime = limits.workload_lifetime if short else limits.quorum_lifetime
    issued = authority.issue(subject.common_name, key, names, [CLIENT, SERVER], lifetime)
    return Issued(certificates.certificate_pem(issued), authority.pem)
