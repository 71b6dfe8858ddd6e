"""Each node's view: what is in it, and the deltas between two."""

from ipaddress import IPv4Address, IPv4Network

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from nodemesh import mergepatch
from nodemesh.api.cluster import NodeClusterSpec
from nodemesh.planning import features
from nodemesh.planning.core.desired import revision_digest
from nodemesh.planning.core.feature import Feature, Sources
from nodemesh.planning.core.records import InstanceRecord, ServiceRecord, Traits
from nodemesh.planning.features import build_views
from nodemesh.planning.network import firewall
from nodemesh.protocol import access, codec
from nodemesh.protocol.mesh import Assignment, Bgp, Firewall, Rule
from tests.support.planning import fleet

FLEET = fleet(5)
FLEET["n1"] = replace(FLEET["n1"], traits=Traits("worker", ingress=True))
FLEET["n2"] = replace(FLEET["n2"], routes=(IPv4Network("192.168.7.0/24"),))
FLEET["n4"] = replace(FLEET["n4"], addresses=(), via="n3")
BGP = {
    "asn": 65000,
    "speakers": {"nodes": ["n1"]},
    "neighbors": [{"address": "192.0.2.9", "asn": 1}],
}


def service(node, **spec):
    spec = {
        "cluster": "c",
        "command": ["/bin/web"],
        "ports": [{"name": "http", "port": 80}],
        **spec,
    }
    placed = InstanceRecord(node, "v", FLEET[node].workload_cidr[2])
    return ServiceRecord("c", version="v", versions={"v": spec}, instances={"0123456789": placed})


def sources(members=FLEET, services=None, **spec):
    return Sources("c", NodeClusterSpec.model_validate(spec), "id", "key", members, services or {})


def on_the_wire(patch):
    return codec.decode(codec.encode(patch), dict)


def changed_views(old, new):
    before, after = build_views(old), build_views(new)
    return {name for name in new.hosts if before.of(name).digest != after.of(name).digest}


def rule(source, target, name="r"):
    return {"name": name, "from": source, "to": target}


names = st.lists(st.sampled_from(sorted(FLEET)), unique=True, min_size=1)
sides = st.one_of(
    names.map(lambda nodes: {"nodes": nodes}),
    st.sampled_from([{"all": True}, {"services": ["web"]}]),
)
rules = st.one_of(
    st.tuples(sides, sides | st.just({"cidrs": ["192.168.7.0/25"]})),
    st.tuples(st.just({"cidrs": ["203.0.113.0/24"]}), sides),
)


@st.composite
def clusters(draw):
    members = {name: FLEET[name] for name in ["n0", *draw(names)]}
    listed = [rule(*ends, f"r{n}") for n, ends in enumerate(draw(st.lists(rules, max_size=3)))]
    site = draw(st.sampled_from([{}, {"ingress": {"hosts": ["web.test"]}}]))
    services = draw(st.sampled_from([{}, *({"web": service(n, **site)} for n in ("n0", "n2"))]))
    policies = draw(st.sampled_from([{}, {"p": {"from": ["web"], "to": "web"}}]))
    return sources(members, services, firewall={"rules": listed}, bgp=BGP, mtlsPolicies=policies)


@given(clusters(), clusters())
def test_a_delta_leads_to_the_whole_view_and_is_empty_only_for_an_equal_digest(first, second):
    old, new = build_views(first).of("n0"), build_views(second).of("n0")
    delta = on_the_wire(new.patch_from(old))
    held, whole = on_the_wire(old.patch_from(None)), on_the_wire(new.patch_from(None))
    assert mergepatch.apply(held, delta) == whole
    assert (old.digest == new.digest) == (held == whole) == (delta == {})


def with_every_rule(assignment, given):
    """The node's assignment as it would be if no rule were left out or narrowed."""
    traits = {name: member.traits for name, member in given.peers.items()}
    every = {
        entry.name: Rule(
            firewall._group(entry.source, traits), firewall._group(entry.target, traits)
        )
        for entry in given.spec.firewall.rules
    }
    bgp = Bgp(65000, ("n1",)) if "n1" in given.hosts else None
    return Assignment(
        assignment.node, replace(assignment.mesh, firewall=Firewall(rules=every), bgp=bgp)
    )


def admitted(assignment):
    every = (*access.openings(assignment), *access.entrances(assignment))
    return {
        (opening.label, frozenset(opening.sources), frozenset(target.blocks))
        for opening in every
        for target in opening.targets
        if opening.sources
    }


@given(clusters())
def test_a_view_admits_exactly_what_the_whole_firewall_would(given):
    views = build_views(given)
    for name in given.hosts:
        own = views.of(name).assignment()
        assert admitted(own) == admitted(with_every_rule(own, given))


@given(clusters())
def test_the_order_of_members_changes_nothing(given):
    backwards = Sources(
        "c", given.spec, "id", "key", dict(reversed(given.members.items())), given.services
    )
    digests = {revision_digest(found, build_views(found)) for found in (given, backwards)}
    assert len(digests) == 1


def test_an_edit_changes_only_the_views_of_those_that_must_act():
    def opening(*targets):
        return sources(firewall={"rules": [rule({"nodes": ["n0"]}, {"nodes": targets})]})

    def serving(host):
        return sources(services={"web": service("n0", ingress={"hosts": [host]})})

    assert changed_views(sources(), opening("n1")) == {"n1"}
    assert changed_views(opening("n1"), opening("n1", "n2")) == {"n2"}
    assert changed_views(sources(), opening("n4")) == {"n3"}
    assert changed_views(serving("a.test"), serving("b.test")) == {"n0", "n1"}
    assert changed_views(sources(bgp=BGP), sources(bgp=BGP | {"neighbors": []})) == {"n1"}


def test_one_more_peer_is_a_small_delta_in_a_large_mesh():
    members, spec = fleet(1000), {"rules": [rule({"roles": ["worker"]}, {"roles": ["worker"]})]}
    new = build_views(sources(dict(members), firewall=spec)).of("n1")
    del members["n500"]
    old = build_views(sources(members, firewall=spec)).of("n1")
    assert len(codec.encode(new.patch_from(old))) < 400


def test_a_registered_feature_adds_its_section_and_its_step(monkeypatch):
    def build(sources, views):
        nodes = [name for name, traits in sources.host_traits.items() if traits.ingress]
        views.add("clock", {"server": IPv4Address("192.0.2.123")}, nodes)
        views.require("clock", "ClockReady", nodes)

    before = build_views(sources())
    monkeypatch.setattr(features, "FEATURES", [*features.FEATURES, Feature(build)])
    after = build_views(sources())
    assert after.of("n1").requirements["clock"].condition == "ClockReady"
    delta = after.of("n1").patch_from(before.of("n1"))
    assert on_the_wire(delta) == {"clock": {"server": "192.0.2.123"}}
    assert after.of("n0").digest == before.of("n0").digest
