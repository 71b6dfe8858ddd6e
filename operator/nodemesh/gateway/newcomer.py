"""Creates a Node for a host that enrolls with a cluster token.

The steps are: reserve a use, create the Node, record the identity, and mark the use spent. Each
is durable and can be repeated, so a host that asks again finishes what was interrupted. The Node
comes before the identity, since only its creation proves that the name was free.
"""

import contextlib
import logging
from dataclasses import dataclass
from datetime import datetime

from msgspec.structs import replace

from nodemesh.api.base import Key
from nodemesh.api.cluster import NodeCluster
from nodemesh.api.node import Node
from nodemesh.errors import NodemeshError
from nodemesh.kube.client import Api, Body, ConflictError, Kind
from nodemesh.kube.records import Records
from nodemesh.pki.tokens import ClusterTarget
from nodemesh.planning.core.records import NodeRecord, TokenRecord
from nodemesh.planning.node import enrollment
from nodemesh.planning.node.enrollment import KEY_ANNOTATION, RULE_ANNOTATION, TOKEN_ANNOTATION

log = logging.getLogger(__name__)

_NODES = Kind.of(Node)


class _NameTakenError(NodemeshError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"the name {name} is taken, and a cluster token never takes one over; rename "
            f"this host, or replace that one with `nodemesh token create --node {name}`"
        )


@dataclass(frozen=True)
class Newcomer:
    """The caller lets one enrollment at a time work on a name."""

    api: Api
    records: Records
    node: Key
    identity: str
    token_key: Key

    async def admit(
        self, claim: enrollment.Claim, admission: ClusterTarget, expires: datetime
    ) -> None:
        if self.identity in self.records.tokens[self.token_key].spent_by:
            return
        cluster = await self._cluster(admission.cluster)
        rules = cluster.spec.enrollment_rules
        rule = enrollment.choose(rules, admission.rules, claim)
        annotations = {
            KEY_ANNOTATION: self.identity,
            RULE_ANNOTATION: rule,
            TOKEN_ANNOTATION: self.token_key.name,
        }
        created = await self._was_created()
        await self.records.tokens.update(
            self.token_key, lambda record: self._reserve(record, admission.uses, expires)
        )
        if not created:
            await self._create(
                enrollment.new_node(self.node, cluster.key.name, rules[rule], annotations)
            )
        await self.records.nodes.update(self.node, self._identify)
        await self.records.tokens.update(self.token_key, self._spend)
        log.info(
            "Node %s: a host at %s enrolled by the rule %s",
            *(self.node, claim.source, rule),
            extra={"object": str(self.node)},
        )

    async def _cluster(self, name: str) -> NodeCluster:
        body = await self.api.get(Kind.of(NodeCluster), self.node.sibling(name))
        cluster = NodeCluster.read(body) if body else None
        if cluster is None or cluster.deleting:
            raise NodemeshError(f"the token is for the NodeCluster {name}, which does not exist")
        if cluster.invalid:
            raise NodemeshError(f"the NodeCluster {name} is invalid: {cluster.invalid}")
        return cluster

    async def _was_created(self) -> bool:
        """Whether an earlier try made the Node. Raise if anything else has or had the name."""
        body = await self.api.get(_NODES, self.node)
        record = self.records.nodes[self.node]
        if body is None and record == NodeRecord():
            return False
        node = Node.read(body) if body else None
        ours = node and not node.deleting and node.metadata.annotations.get(KEY_ANNOTATION)
        if ours != self.identity or record.identity not in (None, self.identity):
            raise _NameTakenError(self.node.name)
        return True

    async def _create(self, body: Body) -> None:
        try:
            await self.api.create(_NODES, body)
        except ConflictError:
            # Someone applied a Node just now, or an earlier try that timed out went through.
            with contextlib.suppress(_NameTakenError):
                if await self._was_created():
                    return
            await self.records.tokens.update(self.token_key, self._release)
            raise _NameTakenError(self.node.name) from None

    def _reserve(self, record: TokenRecord, uses: int, expires: datetime) -> TokenRecord:
        nodes = {self.identity: self.node.name} | record.nodes
        if nodes[self.identity] != self.node.name:
            raise NodemeshError(f"this host is already enrolling as {nodes[self.identity]}")
        if len(nodes) > uses:
            raise NodemeshError(
                f"the token's uses are spent (it had {uses}); "
                "make a new one with `nodemesh token create`"
            )
        return replace(record, nodes=nodes, expires=expires)

    def _release(self, record: TokenRecord) -> TokenRecord:
        return replace(record, nodes={k: n for k, n in record.nodes.items() if k != self.identity})

    def _identify(self, record: NodeRecord) -> NodeRecord:
        if record.identity not in (None, self.identity):
            raise _NameTakenError(self.node.name)
        return replace(record, identity=self.identity, token_id=self.token_key.name)

    def _spend(self, record: TokenRecord) -> TokenRecord:
        return replace(record, spent_by=tuple(sorted({*record.spent_by, self.identity})))
