"""The quorum section of a NodeCluster, and its status."""

from datetime import timedelta
from typing import Annotated

from pydantic import Field

from nodemesh.api.base import GROUP, Model
from nodemesh.api.rules import Rule
from nodemesh.api.selector import Selector
from nodemesh.api.values import Duration, ObjectName

FORCE_LEAVE_ANNOTATION = f"{GROUP}/force-leave"

_DISTINCT = Rule(
    "self.all(one, self.exists_one(other, one == other))",
    lambda names: len(set(names)) == len(names),
    "a founder is listed twice",
)


class Quorum(Model):
    """An etcd cluster on the Nodes whose role is `control-plane`."""

    checks = (
        Rule(
            "size(self.initialPeers) <= self.maxVoters",
            lambda quorum: len(quorum.initial_peers) <= quorum.max_voters,
            "initialPeers lists more founders than maxVoters allows",
        ),
    )

    initial_peers: Annotated[tuple[ObjectName, ...], Field(min_length=1, max_length=9), _DISTINCT]
    """The founders. The first bootstraps. It is read only until the quorum has formed."""
    max_voters: Annotated[int, Field(ge=1, le=9, strict=True)] = 5
    """Further control-plane Nodes wait as spares."""
    replace_after: Duration | None = None
    """Replace a voter that has been dead this long with a spare. By default, never."""
    learner_timeout: Duration = timedelta(minutes=5)
    """Remove a learner that has made no progress for this long, so that others can join."""
    retention: Duration = timedelta(hours=1)
    """How much history etcd keeps before it compacts. A change restarts the members in turn."""
    clients: Selector | None = None
    """Who gets a client certificate and may connect, beside the members."""


class QuorumStatus(Model):
    """The quorum's committed membership, as etcd last reported it."""

    leader: str | None = None
    """The leader's node; absent while no leader is observed."""
    term: int | None = None
    """The Raft term of that leader."""
    voters: tuple[str, ...] = ()
    """The nodes that vote."""
    learners: tuple[str, ...] = ()
    """The nodes that are catching up, and do not count toward a majority."""
    membership_version: int = 0
    """Rises with each change of voters or learners."""
    versions: dict[str, str] | None = None
    """The version of etcd that each member runs, by node, where its agent says so."""
