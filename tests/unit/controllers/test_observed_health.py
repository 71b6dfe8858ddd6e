"""No status is ahead of what the hosts have reported. Every sleep here is on virtual time."""

from asyncio import sleep

from msgspec.structs import replace

from nodemesh.api.base import Key
from nodemesh.api.node import ROTATE_ANNOTATION
from nodemesh.planning.node.progress import DISCOVERY_TIMEOUT
from nodemesh.protocol.messages import News
from tests.support import invariants
from tests.support.simulated import new_public_key
from tests.support.virtual_operator import on_virtual_time


def written(operator, name, since):
    return [body for body in operator.api.versions[since:] if body["metadata"]["name"] == name]


async def tell(agent):
    await agent._send(agent.socket, News(agent.report()))


@on_virtual_time
async def test_a_new_key_is_ready_only_with_the_revision_that_has_it(operator):
    a, _ = await operator.mesh("ab")
    plain, keys = a.report, (a.public_key, new_public_key())
    a.report = lambda: replace(plain(), keys=keys)
    await tell(a)
    await sleep(5)
    before, since = operator.status("nodes", "a"), len(operator.api.versions)
    request = {"metadata": {"annotations": {ROTATE_ANNOTATION: "now"}}}
    await operator.api.patch(operator._cache("nodes").kind, Key("team", "a"), request)
    await sleep(10)
    ready = [b["status"] for b in written(operator, "a", since) if invariants.holds(b, "Ready")]
    assert {(status["publicKey"], status["appliedRevision"]) for status in ready} == {
        (keys[0], before["appliedRevision"]),
        (keys[1], before["appliedRevision"] + 1),
    }


async def change_with_a_node_that_converges_early(operator):
    """`a` applies the change while its peers are away, and does not see them when they return."""
    a, *others = await operator.mesh("abc")
    for agent in others:
        operator.disconnect(agent)
    a.missing = ("b", "c")
    await operator.edit("nodeclusters", "mesh", firewall={"defaultAction": "Allow"})
    await sleep(2)
    since = len(operator.api.versions)
    for agent in others:
        agent.missing = ("a",)
        operator.connect(agent)
    await sleep(DISCOVERY_TIMEOUT.total_seconds() / 2)
    assert [operator.status("nodes", name)["phase"] for name in "abc"] == ["Converged"] * 3
    assert operator.status("nodeclusters", "mesh")["phase"] == "Reconciling"
    return a, since


@on_virtual_time
async def test_a_cluster_is_never_active_with_a_node_that_goes_on_seeing_nobody(operator):
    _, since = await change_with_a_node_that_converges_early(operator)
    await sleep(DISCOVERY_TIMEOUT.total_seconds())
    phases = [body["status"]["phase"] for body in written(operator, "mesh", since)]
    assert "Active" not in phases
    assert phases[-1] == "Degraded"


@on_virtual_time
async def test_it_is_active_once_that_node_sees_a_peer(operator):
    a, _ = await change_with_a_node_that_converges_early(operator)
    a.missing = ()
    await tell(a)
    await sleep(2)
    assert operator.status("nodeclusters", "mesh")["phase"] == "Active"
