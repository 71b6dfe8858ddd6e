"""The limits on host deployments, whatever order hosts finish in."""

from datetime import UTC, datetime, timedelta
from ipaddress import IPv4Address, IPv4Network

from hypothesis import given
from hypothesis import strategies as st

from nodemesh.api.deployment import HostDeploymentSpec
from nodemesh.planning.core.records import DeploymentRecord, HostRun, Membership, Traits
from nodemesh.planning.deployments.dispatch import Dispatcher, Situation, absorb
from nodemesh.planning.services.scheduling import HostView
from nodemesh.protocol.deployments import Job
from nodemesh.protocol.report import Liveness, Report

NOW = datetime(2026, 1, 1, tzinfo=UTC)
NAMES = "abcdefghij"
MEMBER = Membership(
    *("c", "m", "i", IPv4Address("10.0.0.1"), IPv4Network("10.1.0.0/24"), Traits("worker")),
    permissions=("host-deployments",),
)


def hosts(jobs):
    return {
        n: HostView(MEMBER, Report(Liveness(1, "converged"), jobs=dict(jobs[n]))) for n in NAMES
    }


wishes = st.tuples(st.sets(st.sampled_from(NAMES), min_size=1), st.integers(1, 4))


@given(
    st.dictionaries(st.sampled_from("xyz"), wishes, min_size=1), st.randoms(use_true_random=False)
)
def test_no_limit_is_ever_passed_and_every_host_is_updated_once(wanted, chance):
    specs = {
        name: HostDeploymentSpec(
            cluster="c",
            selector={"nodes": sorted(nodes)},
            revision="1",
            apply=["x"],
            max_unavailable=most,
        )
        for name, (nodes, most) in wanted.items()
    }
    records, jobs, voters = (
        dict.fromkeys(specs, DeploymentRecord("c")),
        {n: {} for n in NAMES},
        set("abc"),
    )
    for _ in range(len(NAMES) * len(specs) + 1):
        records = {name: absorb(name, r, "1", hosts(jobs), NOW) for name, r in records.items()}
        dispatcher = Dispatcher(specs, records, Situation(hosts(jobs), voters, voters))
        for name in specs:
            dispatcher.start_hosts(name, NOW)
        records = dispatcher.records
        in_progress = sorted(
            (node, name) for name, record in records.items() for node in record.in_progress
        )
        busy = {node for node, _ in in_progress}
        assert len(busy) == len(in_progress)
        assert len(busy & voters) <= 1
        for name, (nodes, most) in wanted.items():
            assert not records[name].in_progress or len(busy & nodes) <= most
        if in_progress:
            node, name = chance.choice(in_progress)
            assert name not in jobs[node]
            jobs[node][name] = Job("1", "done")
    assert {name: set(r.updated) for name, r in records.items()} == {
        n: w[0] for n, w in wanted.items()
    }


def test_a_host_that_is_stuck_fails_at_its_deadline_and_a_late_success_clears_that():
    jobs = {name: {} for name in NAMES} | {"a": {"x": Job("1", "applying")}}
    record = DeploymentRecord("c", "1", in_progress={"a": HostRun("1", NOW)})
    assert absorb("x", record, "1", hosts(jobs), NOW - timedelta(seconds=1)) == record
    late = absorb("x", absorb("x", record, "1", hosts(jobs), NOW), "1", hosts(jobs), NOW)
    assert (late.in_progress, list(late.failures)) == ({}, ["a"])
    jobs["a"]["x"] = Job("1", "done")
    assert absorb("x", late, "1", hosts(jobs), NOW) == DeploymentRecord("c", "1", ("a",))
