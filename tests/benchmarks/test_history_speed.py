"""What describing a revision costs, against building and hashing the views that it describes."""

import time
from datetime import UTC, datetime

from nodemesh.api.cluster import NodeCluster, NodeClusterSpec
from nodemesh.planning import features
from nodemesh.planning.core.desired import Basis, Desired, Plan, revision_digest
from nodemesh.planning.core.feature import Sources
from nodemesh.planning.history.revisions import Revision, describe
from nodemesh.protocol.messages import Position
from tests.support.planning import fleet


def planned(members, number, rules):
    spec = NodeClusterSpec(firewall={"rules": rules})
    sources = Sources("mesh", spec, "id", "key", members)
    views = features.build_views(sources)
    desired = Desired(Position("id", number, revision_digest(sources, views)), views)
    return Plan(spec, False, desired, None, {}, {}, basis=Basis(sources, number - 1))


def test_describing_a_revision_of_5000_nodes_costs_less_than_planning_it():
    members, everyone = fleet(5000), {"all": True}
    before, began = planned(members, 1, []), time.process_time()
    after = planned(members, 2, [{"name": "ssh", "from": everyone, "to": everyone}])
    planning = time.process_time() - began
    cluster = NodeCluster(metadata={"name": "mesh"})
    (effect,) = describe(Revision(cluster, datetime.now(UTC), before, after, [])).effects
    describing = time.process_time() - began - planning
    print(f"planning {planning:.3f} s, describing {describing:.3f} s")
    assert effect.line.endswith("and 4990 more: the rule ssh is added")
    assert describing < planning
