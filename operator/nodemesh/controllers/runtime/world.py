"""Everything that the controllers know, in one place."""

from collections.abc import Callable, Mapping

from nodemesh.api.base import Key, Truth
from nodemesh.api.cluster import NodeCluster
from nodemesh.api.deployment import HostDeployment
from nodemesh.api.node import Node
from nodemesh.api.quorum import FORCE_LEAVE_ANNOTATION
from nodemesh.api.request import NodeRequest
from nodemesh.api.service import NodeService
from nodemesh.errors import NodemeshError
from nodemesh.gateway.presence import Presence
from nodemesh.gateway.session import A, DisconnectedError, Session
from nodemesh.kube.cache import Cache
from nodemesh.kube.client import Api
from nodemesh.kube.events import Events
from nodemesh.kube.keyring import Keyrings
from nodemesh.kube.records import Records
from nodemesh.kube.secrets import SecretCache
from nodemesh.planning.core.desired import Plan
from nodemesh.planning.core.records import Membership
from nodemesh.planning.services.scheduling import HostView
from nodemesh.planning.status.conditions import Problem
from nodemesh.planning.status.node import REACHABLE
from nodemesh.protocol.messages import Command


def wanted_cluster(node: Node) -> str | None:
    return None if node.deleting else node.spec.cluster


class World:
    def __init__(self, api: Api) -> None:
        self.clusters = Cache(api, NodeCluster)
        self.nodes = Cache(api, Node, group_by=wanted_cluster)
        self.requests = Cache(api, NodeRequest)
        self.services = Cache(api, NodeService, group_by=lambda service: service.spec.cluster)
        self.deployments = Cache(api, HostDeployment, group_by=lambda found: found.spec.cluster)
        self.api = api
        self.caches = (self.clusters, self.nodes, self.services, self.deployments, self.requests)
        self.keyrings = Keyrings(api)
        self.secrets = SecretCache(api)
        self.records = Records(api)
        self.presence = Presence()
        self.events = Events(api)
        self.plans: dict[Key, Plan] = {}
        self.stalls: dict[Key, Problem] = {}  # The clusters for which no new plan can be made.

    def session(self, node: Key) -> Session | None:
        """The connection of the host that is this node now."""
        session = self.presence.session(node)
        current = session and session.identity == self.records.nodes[node].identity
        return session if session and current and not session.closed else None

    async def ask(
        self, node: Key, build: Callable[[int], Command], expected: type[A], timeout: float = 15
    ) -> A:
        """Put a question to a node's agent, with every failure as one line."""
        try:
            if session := self.session(node):
                return await session.ask(build, expected, timeout)
        except TimeoutError:
            raise NodemeshError(f"{node.name} did not answer within {timeout:g} s") from None
        except DisconnectedError:
            pass
        raise NodemeshError(f"the agent of {node.name} is not connected")

    def hosts(self, cluster: Key, members: Mapping[str, Membership]) -> dict[str, HostView]:
        """Those of the members whose host has ever connected, each with its latest report."""

        def view(key: Key, member: Membership) -> HostView:
            session, node = self.session(key), self.nodes.get(key)
            contact = node.status.condition(REACHABLE) if node and not session else None
            since = (
                contact.last_transition_time if contact and contact.status is Truth.FALSE else None
            )
            return HostView(member, session.report if session else None, since)

        return {name: view(cluster.sibling(name), m) for name, m in members.items() if m.addresses}

    def awaits_quorum(self, node: Key) -> bool:
        """Whether a node's leave must wait until its member has been taken out."""
        leave = self.records.nodes[node].leave
        cluster = self.clusters.get(node.sibling(leave.cluster)) if leave else None
        if leave is None or cluster is None or cluster.deleting:
            return False
        record = self.records.clusters[cluster.key]
        forced = (
            cluster.metadata.annotations.get(FORCE_LEAVE_ANNOTATION, "").replace(",", " ").split()
        )
        seated = (
            record.mesh_id == leave.mesh_id
            and record.quorum.formed
            and node.name in record.quorum.seats
        )
        return seated and cluster.spec.quorum is not None and node.name not in forced

    def suspended(self, cluster: Key) -> bool:
        found = self.clusters.get(cluster)
        return found is not None and found.spec.suspend and not found.deleting
