"""Taking access away goes through, whatever becomes of the rest of its revision."""

import errno
import random
from ipaddress import IPv4Network
from itertools import product

import pytest

from nodemesh.agent.core import last_good
from nodemesh.agent.core.revocation import without_revoked
from nodemesh.protocol import access, codec
from nodemesh.protocol.mesh import Assignment, Mesh
from tests.support.simulated import new_public_key
from tests.support.steps import MEMBERS, MemoryHost, MemoryStep, in_a_loop, view


async def converged(folder):
    firewall = MemoryStep("firewall", risky=True, foundation=True, guards="wireguard")
    machine = MemoryHost(folder, firewall, MemoryStep("wireguard", "firewall", risky=True))
    await machine.start()
    await machine.apply(1, view(1, "ab", [22, 80]))
    return machine


@pytest.mark.parametrize("fault", ["fails", "refuses", "cuts off", "outage", "unreadable"])
@pytest.mark.parametrize("step", [0, 1])
@in_a_loop
async def test_a_rule_and_a_peer_go_although_their_revision_does_not_hold(tmp_path, fault, step):
    machine, document = await converged(tmp_path), view(2, "ac", [80, 443])
    if fault == "cuts off":
        machine.gateway = lambda: "silent" if machine.ports[step] == 2 else "answers"
    elif fault == "outage":
        machine.gateway = lambda: "silent"
    elif fault == "unreadable":
        document["bgp"] = "of a later release"
    else:
        getattr(machine.steps[step], fault).add(2)
    await machine.apply(2, document)
    for later in (machine.host.repair, machine.start, lambda: machine.start(rebooted=True)):
        assert machine.steps[1].access == {"a", 80}
        assert not machine.steps[0].access & {"b", 22}
        await later()
    assert machine.steps[1].access == {"a", 80}


@in_a_loop
async def test_a_step_whose_foundation_is_broken_is_still_told_to_revoke(tmp_path):
    machine = await converged(tmp_path)
    firewall, tunnel = machine.steps
    firewall.fails = {1}
    assert await machine.errors(2, view(1, "a")) == {"firewall": "failed"}
    assert tunnel.revoked_to.members.keys() == {"me", "a"}


@in_a_loop
async def test_a_removal_that_itself_cuts_the_host_off_is_undone_alone(tmp_path):
    machine = await converged(tmp_path)
    firewall, tunnel = machine.steps
    tunnel.could_cut_off = lambda held, wanted: held.peers != wanted.peers
    machine.gateway = lambda: "answers" if "b" in tunnel.access else "silent"
    assert await machine.apply(2, view(1, "a", [80])) is None
    assert "cut the host off" in machine.host.rollback.reason
    await machine.start(rebooted=True)
    assert ("b" in tunnel.access, firewall.access) == (True, {"a", 80})


@pytest.mark.parametrize("outgrows_its_file", [False, True])
@in_a_loop
async def test_a_full_disk_brings_no_access_back_and_is_reported(
    tmp_path, monkeypatch, outgrows_its_file
):
    machine, write = await converged(tmp_path), last_good.write_atomically

    def unless_on_disk(path, content):
        if path.parent == machine.disk:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(last_good, "write_atomically", unless_on_disk)
        if outgrows_its_file:
            await machine.apply(2, view(1, "ab", [22, 80, *range(1000, 1100)]))
        grown = view(1, "a", [80, *range(1000, 1100)])
        assert "No space left on device" in (await machine.apply(2, grown)).error
        assert "No space left on device" in (await machine.start()).remaining[0]
        assert machine.steps[0].access == {"a", 80, *range(1000, 1100)}
        await machine.start(rebooted=True)
        assert machine.steps[0].access == {"a", 80}
        await machine.apply(2, grown)

    assert (await machine.host.repair()).remaining == ()
    assert not (machine.run / "state.json").exists()
    assert last_good.load(machine.disk / "state.json").holds.document == grown


def random_view(chance):
    def group():
        nodes = dict.fromkeys(chance.sample(sorted(MEMBERS), chance.randint(0, 3)), True)
        return {"everyone": chance.random() < 0.3, "nodes": nodes}

    def ports():
        spans = (sorted(chance.choices(range(1, 6), k=2)) for _ in range(chance.randint(0, 2)))
        return [{"protocol": "tcp", "first": first, "last": last} for first, last in spans]

    rules = {
        name: {"sources": group(), "targets": group(), "ports": ports()}
        for name in chance.sample("xyz", chance.randint(0, 3))
    }
    firewall = {"allowAll": chance.random() < 0.15, "rules": rules}
    peers = chance.sample("abc", chance.randint(1, 3))
    return codec.from_document(view(1, peers) | {"firewall": firewall}, Mesh)


def allowed(mesh, rule=None):
    """Each peer and port that gets through to `me`."""
    wanted = Assignment("me", mesh)

    def among(member, blocks):
        return any(member.address in IPv4Network(block) for block in blocks)

    return {
        (name, port)
        for opening in access.openings(wanted)
        if rule in (None, opening.name)
        for name, port, target in product(wanted.peers, range(1, 7), opening.targets)
        if among(wanted.peers[name], opening.sources) and among(wanted.me, target.blocks)
        if access.covers(target.ports, "tcp", port)
    }


def test_what_is_left_is_allowed_by_both_revisions_and_includes_what_a_rule_kept():
    chance = random.Random(1)
    for _ in range(1000):
        old, new = random_view(chance), random_view(chance)
        left = allowed(without_revoked(Assignment("me", old), new))
        assert left <= allowed(old) & allowed(new)
        assert all(allowed(old, rule) & allowed(new, rule) <= left for rule in "xyz")
        assert without_revoked(Assignment("me", old), old) == old


def test_old_keys_callers_sites_and_clients_are_revoked_too():
    def mesh(key, names):
        site = {"hosts": [f"{name}.example.com" for name in names], "tls": "None"}
        service = {"site": site, "policy": {"callers": list(names), "strict": True}}
        quorum = {"lineage": {"meshId": "m", "epoch": 0}, "retention": 1}
        document = view(1, "ab", services={"web": service}, bgp={"asn": 1, "speakers": list(names)})
        document["quorum"] = quorum | {"clients": dict.fromkeys(names, True)}
        document["members"]["a"] = MEMBERS["a"] | {"publicKey": key}
        return codec.from_document(document, Mesh)

    old, key = mesh(new_public_key(), "ab"), new_public_key()
    assert without_revoked(Assignment("me", old), mesh(key, "ac")) == mesh(key, "a")


def test_a_caller_is_revoked_when_its_whole_policy_is_removed():
    old, new = (
        codec.from_document(view(services={"web": service}), Mesh)
        for service in ({"policy": {"callers": ["a"], "strict": True}}, {})
    )
    left = without_revoked(Assignment("me", old), new).services["web"].policy
    assert (left.callers, left.strict) == ((), True)
