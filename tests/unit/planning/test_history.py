"""What the history keeps, and whom it names for an edit."""

import base64
import gzip
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodemesh.api.cluster import NodeCluster, NodeClusterSpec
from nodemesh.api.node import Node
from nodemesh.api.service import NodeService
from nodemesh.errors import NodemeshError
from nodemesh.kube import freshness, history
from nodemesh.planning.core.desired import Basis, Desired, Plan
from nodemesh.planning.core.feature import Sources
from nodemesh.planning.features import build_views
from nodemesh.planning.history import edits, transitions
from nodemesh.planning.history.entries import MAX_EDIT_BYTES, MAX_OTHER_BYTES, Edit, Entry, bounded
from nodemesh.planning.history.filters import parse_subject
from nodemesh.planning.history.revisions import Revision, describe, with_effects
from nodemesh.planning.status.conditions import stalled, stamp
from nodemesh.protocol import codec
from nodemesh.protocol.keys import KeyOrder
from nodemesh.protocol.messages import Position

START = datetime(2026, 1, 1, tzinfo=UTC)


def entry(second, reason, name="a", manager=None, message=None):
    made = (Edit("edited", "Node", name, manager),) if manager else ()
    moment, message = START + timedelta(seconds=second), message or f"number {second}"
    return Entry(moment, "mesh", "Node", name, reason, message, edits=made)


def test_churn_pushes_out_only_its_own_past():
    rare = [entry(0, "Edited", manager="flux"), entry(1, "KeyRotated")]
    flapping = [entry(n, "Unreachable", f"n{n}") for n in range(2, 5000)]
    scaling = [entry(n, "Edited", manager="autoscaler") for n in range(5000, 10000)]
    kept = bounded(rare + flapping + scaling)
    assert kept[:2] == rare
    assert {flapping[-1], scaling[-1]} <= set(kept)
    assert not {flapping[0], scaling[0]} & set(kept)


def test_repeats_are_counted_and_a_write_that_is_repeated_adds_nothing():
    runs = [entry(n, "RunSucceeded", message="it ran") for n in range(3)]
    others = [entry(3, "RunFailed"), entry(4, "RunSucceeded", message="it ran")]
    kept = bounded(runs + others + others)
    assert [(e.time.second, e.repeats) for e in kept] == [(2, 2), (3, 0), (4, 0)]


@given(st.lists(st.tuples(st.sampled_from("XY"), st.sampled_from([None, "a", "b"]), st.booleans())))
def test_what_is_kept_fits_in_order_and_no_edit_gives_way_to_anything_else(sorts):
    entries = [
        entry(n, reason, manager=manager, message=str(n).ljust(100_000 if large else 1))
        for n, (reason, manager, large) in enumerate(sorts)
    ]
    kept = bounded(entries)
    assert len(codec.encode(kept)) <= MAX_EDIT_BYTES + MAX_OTHER_BYTES + len("[]")
    assert kept == [e for e in entries if e in kept] == bounded(kept)
    assert [e for e in kept if e.edits] == bounded(e for e in entries if e.edits)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b'{"version": 2}', "format version 2"),
        (b'{"version": 1, "entries": [{}]}', "is damaged"),
        (b" " * 2**21 + b'{"version": 1, "entries": []}', "is damaged"),
    ],
    ids=["newer", "malformed", "oversized"],
)
def test_a_record_that_cannot_be_read_is_not_replaced(text, cause):
    key = history.location("team")
    body = history.extended(key, None, [entry(0, "Left")])
    assert history.entries_of(body) == [entry(0, "Left")]
    body["binaryData"] = {"history.json.gz": base64.b64encode(gzip.compress(text)).decode()}
    with pytest.raises(NodemeshError, match=cause):
        history.extended(key, body, [])


def test_a_step_of_a_rotation_is_named_and_its_key_is_not():
    def plan(number, order):
        sources = Sources("mesh", NodeClusterSpec(), "id", "old-secret", {}, keys={"gossip": order})
        desired = Desired(Position("id", number, str(number)), build_views(sources))
        return Plan(sources.spec, False, desired, None, {}, {}, basis=Basis(sources, number - 1))

    before = plan(1, KeyOrder("old-secret"))
    after = plan(2, KeyOrder("new-secret", in_use=False, previous="old-secret"))
    found = describe(Revision(NodeCluster(metadata={"name": "mesh"}), START, before, after, []))
    assert with_effects(found) == (
        "revision 2, after the rotation of gossip took a step. "
        "Changes: the new gossip key is trusted"
    )
    assert b"secret" not in codec.encode(found)


@pytest.mark.parametrize("reason", ["InstancesNotReady", "RolloutWaiting", "BeforeRolloutFailed"])
def test_an_event_does_not_repeat_what_a_program_printed(reason):
    old = NodeService(metadata={"name": "db"}, spec={"cluster": "mesh", "command": ["db"]})
    status = stamp(old.status, old, stalled(reason, "cannot log in with hunter2"), START)
    change = transitions.of_readiness(old, old.model_copy(update={"status": status}))
    assert (change.reason, "hunter2" in change.message) == (reason, False)


def manager(name, time, *fields):
    return {"manager": name, "time": time, "fieldsV1": {"f:spec": {f"f:{f}": {} for f in fields}}}


@pytest.mark.parametrize(
    ("spec", "managers", "author"),
    [
        ({"pool": "new"}, [manager("flux", "1", "pool"), manager("me", "2", "cluster")], "flux"),
        ({}, [manager("flux", "3", "cluster")], "flux"),
        ({}, [manager("flux", "1", "cluster")], None),
    ],
    ids=["the field's owner", "a removal by apply", "a removal by patch"],
)
def test_an_edit_is_never_put_down_to_a_bystander(spec, managers, author):
    old, new = (Node(metadata={"name": "a"}, spec=s) for s in ({"pool": "old"}, spec))
    edit = edits.between(old, new, managers, {("flux", "1")})
    assert edit == Edit("edited", "Node", "a", author, ("spec.pool",))


def test_the_removal_of_a_last_entry_is_not_put_down_to_the_objects_creator():
    spec = {"cluster": "mesh", "command": ["db"]}
    specs = (spec | {"env": [{"name": "A", "value": "b"}]}, spec)
    old, new = (NodeService(metadata={"name": "db"}, spec=s) for s in specs)
    managers = [manager("creator", "1", "env"), manager("flux", "3", "command")]
    assert edits.between(old, new, managers, {("creator", "1")}).manager == "flux"


@pytest.mark.parametrize(
    "kind", ["service", "NodeService", "nodeservices", "nodeservice.nodemesh.io"]
)
def test_an_object_is_named_as_kubectl_names_it(kind):
    assert parse_subject(f"{kind}/web") == ("NodeService", "web")


@pytest.mark.parametrize(
    ("seconds", "age"), [(15, None), (16, "under a minute"), (7300, "2 hours")]
)
def test_a_lease_is_judged_by_the_clock_of_the_api_server(seconds, age):
    metadata = {"namespace": "home", "managedFields": [manager("nodemesh", START.isoformat())]}
    lease = {
        "metadata": metadata,
        "spec": {"holderIdentity": "a", "renewTime": "1999-01-01T00:00Z"},
    }
    found = freshness.judge(lease, "team", START + timedelta(seconds=seconds))
    assert (found.running, f"{age} ago" in found.message) == (age is None, age is not None)


def test_the_hold_of_a_restore_is_named_with_its_remedy():
    lease = {"metadata": {"namespace": "home"}, "spec": {"holderIdentity": "restore/1"}}
    found = freshness.judge(lease, "team", START)
    assert (found.running, "run it again" in found.message) == (False, True)
