"""Whose certificates are revoked, and for how long."""

from datetime import UTC, datetime, timedelta

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from nodemesh.api.node import NodeStatus
from nodemesh.planning.core.holders import MAX_REVOKED, Holders, after_issue, holder_of
from nodemesh.planning.core.records import HolderRecord, RevocationProgress
from nodemesh.planning.network.revoked_certificates import decide, to_record
from tests.support.planning import fleet

NOW = datetime(2030, 1, 1, tzinfo=UTC)
HOURS = st.integers(1, 3000).map(lambda hours: timedelta(hours=hours))


@given(st.lists(st.tuples(HOURS, HOURS), min_size=1))
def test_a_record_outlasts_every_certificate_of_its_holder(issues):
    record, now, ends = HolderRecord(), NOW, []
    for pause, lifetime in issues:
        now += pause
        record = after_issue(record, "workloads", now, lifetime)
        ends.append(now + lifetime)
    assert record.expires >= max(ends)


def test_a_full_list_leaves_out_those_that_expire_first():
    former = {
        f"{n:024x}": HolderRecord(authorities=("workloads",), expires=NOW - timedelta(seconds=n))
        for n in range(MAX_REVOKED + 3)
    }
    holders = Holders(former=former)
    assert holders.revoked("workloads").holders == tuple(former)[:MAX_REVOKED]
    assert holders.unlisted == 3
    assert holders.revoked("quorum-peers").holders == ()


def plan(progress, members, applied):
    current = {name: holder_of(name, member, "key") for name, member in members.items()}
    hosts = dict.fromkeys(members, NodeStatus(applied_revision=applied))
    return to_record(progress, decide(progress, Holders(current), members, hosts), revision=7)


def test_unnamed_certificates_are_refused_only_after_a_removal_and_every_renewal():
    older = fleet(3)
    upgraded = plan(RevocationProgress(), older, applied=6)
    newcomer = {"new": replace(older["n0"], joined=7)}
    assert not plan(plan(upgraded, older | newcomer, 7), older, 7).unnamed_refused

    del older["n2"]
    waiting = plan(upgraded, older, applied=6)
    assert not waiting.unnamed_refused
    assert plan(waiting, older, applied=7).unnamed_refused
