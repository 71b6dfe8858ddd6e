"""Which etcd may open which data, and the order in which members move to a newer one."""

import asyncio
import subprocess
import sys
from ipaddress import IPv4Address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodemesh.agent.features.quorum import etcd_programs
from nodemesh.agent.features.quorum.etcd import Etcd, running_flags
from nodemesh.agent.features.quorum.etcd_programs import Program
from nodemesh.agent.linux.programs import HostError
from nodemesh.planning.quorum.steps import RaftMember, Step
from nodemesh.planning.quorum.upgrade import next_restart, next_upgrade
from nodemesh.protocol.quorum import EtcdStatus, Lineage, Quorum

OLD, NEW = "3.4.16", "3.5.16"


@pytest.fixture
def choose(tmp_path, monkeypatch):
    """Choose among programs that only print their versions. The preferred one comes first."""

    def choose(installed, data):
        for version in installed:
            (program := tmp_path / version / "etcd").parent.mkdir()
            program.write_text(f"#!/bin/sh\necho 'etcd Version: {version}'\n")
            program.chmod(0o755)
        monkeypatch.setenv("PATH", ":".join(str(tmp_path / version) for version in installed))
        return asyncio.run(etcd_programs.choose(data, may_move=False)).version

    return choose


@pytest.mark.parametrize(
    ("installed", "data", "chosen"),
    [
        ([NEW, OLD], None, NEW),
        ([NEW, OLD], OLD, OLD),
        ([NEW], OLD, NEW),
        ([NEW, "3.6.4"], "3.6.1", "3.6.4"),
        (["damaged", OLD], OLD, OLD),
    ],
)
def test_a_member_keeps_to_the_series_of_its_data(choose, installed, data, chosen):
    assert choose(installed, data) == chosen


@pytest.mark.parametrize(
    ("installed", "data", "message"),
    [
        ("3.3.25", None, "is etcd 3.3.25, and 3.4 or newer is needed; move the host to the"),
        (OLD, NEW, "is etcd 3.4.16, which cannot open the quorum's data of etcd 3.5; put"),
        ("3.6.4", OLD, "is etcd 3.6.4, which cannot open .* 3.4; move to etcd 3.5 first"),
        ("damaged", None, "does not print its version"),
    ],
)
def test_a_program_that_is_too_old_or_too_new_is_named(choose, installed, data, message):
    with pytest.raises(HostError, match=message):
        choose([installed], data)


def test_only_a_late_3_5_moves_to_3_6():
    program = Program("etcd", "3.6.4")
    assert "3.5.26 or later first" in etcd_programs.upgrade_obstacle(program, NEW)
    assert etcd_programs.upgrade_obstacle(program, "3.5.26") is None


# None stands for an agent of the first release.
ENGINES = [
    None,
    EtcdStatus(OLD, OLD),
    EtcdStatus(OLD, NEW),
    EtcdStatus(NEW, NEW),
    EtcdStatus(OLD, NEW, False, "!"),
]


@given(st.lists(st.tuples(st.sampled_from(ENGINES), st.booleans()), min_size=1, max_size=5))
def test_no_member_moves_unless_all_are_healthy_and_can_follow(hosts):
    voters = [
        RaftMember(str(n), str(n), False, healthy, True) for n, (_, healthy) in enumerate(hosts)
    ]
    engines = {str(n): engine for n, (engine, _) in enumerate(hosts) if engine}
    ready = all(healthy and engine in ENGINES[2:4] for engine, healthy in hosts)
    due = EtcdStatus(OLD, NEW) in engines.values()
    assert isinstance(next_upgrade(voters, "0", engines), Step) == (ready and due)


def test_the_leader_hands_over_and_goes_last():
    voters = [RaftMember(name, name, False, True, True) for name in "abc"]
    engines, leader, steps = dict.fromkeys("abc", EtcdStatus(OLD, NEW)), "a", []
    while (step := next_upgrade(voters, leader, engines)) and len(steps) < 9:
        steps.append(f"{step.verb} {step.name}")
        if step.verb == "transfer":
            leader = step.id
        else:
            engines[step.name] = EtcdStatus(NEW, NEW)
    assert steps == ["upgrade b", "upgrade c", "transfer b", "upgrade a"]


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=5))
def test_changed_flags_restart_each_member_once_and_only_while_all_are_healthy(hosts):
    voters = [RaftMember(str(n), str(n), False, up, True) for n, (_, up) in enumerate(hosts)]
    due = [str(n) for n, (changed, _) in enumerate(hosts) if changed]
    engines = {m.name: EtcdStatus(OLD, NEW, flags_changed=m.name in due) for m in voters}
    leader, restarted = "0", []
    for _ in range(len(hosts) + 1):
        step = next_restart(voters, leader, engines)
        if isinstance(step, Step) and step.verb == "transfer":
            leader = step.id
        elif isinstance(step, Step):
            assert step.verb == "restart"
            assert step.id != leader or len(voters) == 1
            restarted.append(step.name)
            engines[step.name] = EtcdStatus(OLD, NEW)
    assert sorted(restarted) == (due if all(up for _, up in hosts) else [])


def test_a_running_etcd_is_judged_by_the_flags_that_count_at_every_start(tmp_path):
    etcd, settings = Etcd(tmp_path, IPv4Address("10.0.0.1")), Quorum(Lineage("m", 1), 3600)
    flags = etcd.flags("a", tmp_path, settings)
    first = etcd.initial_flags("a", {"b": IPv4Address("10.0.0.2")}, settings.lineage)
    # The first release put them in this order.
    command = [sys.executable, "-c", "print(flush=True); input()", flags[0], *first, *flags[1:]]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        found = running_flags(process.pid)
        process.communicate(b"\n")
    assert found == flags != etcd.flags("a", tmp_path, Quorum(settings.lineage, 60))
