"""Which rules of other firewalls count as blocking the mesh."""

from ipaddress import IPv4Network

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodemesh.agent.features.firewall.foreign_rules import Flow, read_iptables, verdicts

TUNNEL = Flow("tunnel", "input", port=51820, tunnels=("mesh0",))
INSIDE = Flow("inside", "input", "mesh0", source=IPv4Network("10.240.0.0/16"), port=17946)
CASES = [
    ("ACCEPT", [], TUNNEL, {"accept"}),
    ("ACCEPT", ["INPUT -p udp -m udp --dport 51820 -j DROP"], TUNNEL, {"accept"}),
    ("ACCEPT", ["INPUT -i eth0 -j own", "own -j DROP"], TUNNEL, {"accept"}),
    ("ACCEPT", ["INPUT -j own", "own -j REJECT --reject-with tcp-reset"], TUNNEL, {"drop"}),
    ("ACCEPT", ["INPUT -j own", "own -p udp -j RETURN", "own -j DROP"], TUNNEL, {"accept"}),
    ("DROP", ["INPUT -i lo -j ACCEPT", "INPUT -i mesh0 -j ACCEPT"], TUNNEL, {"policy"}),
    ("DROP", ["INPUT -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT"], TUNNEL, {"policy"}),
    ("DROP", ["INPUT -p udp -m multiport --dports 53,51000:52000 -j ACCEPT"], TUNNEL, {"accept"}),
    ("DROP", ["INPUT -p tcp -m tcp --dport 51820 -j ACCEPT"], TUNNEL, {"policy"}),
    ("DROP", ["INPUT -s 192.0.2.0/24 -j ACCEPT"], TUNNEL, {"accept", "policy"}),
    ("DROP", ["INPUT -m set --match-set peers src -j ACCEPT"], TUNNEL, {"accept", "policy"}),
    ("DROP", ["INPUT -s 192.0.2.0/24 -j ACCEPT"], INSIDE, {"policy"}),
    ("DROP", ["INPUT -s 10.0.0.0/8 -j ACCEPT"], INSIDE, {"accept"}),
    ("DROP", ["INPUT ! -i eth0 -j ACCEPT"], INSIDE, {"accept"}),
    ("DROP", ['INPUT -i me+ -m comment --comment "-j DROP" -j ACCEPT'], INSIDE, {"accept"}),
    ("DROP", ["INPUT -g own", "INPUT -j ACCEPT"], INSIDE, {"policy"}),
]


def table(policy, rules):
    lines = ["*filter", f":INPUT {policy} [0:0]", ":own - [0:0]", *(f"-A {r}" for r in rules)]
    return read_iptables("\n".join(lines), "ip", "nft")


@pytest.mark.parametrize(("policy", "rules", "flow", "expected"), CASES)
def test_only_a_default_drop_that_nothing_lifts_blocks(policy, rules, flow, expected):
    assert verdicts(table(policy, rules), "INPUT", flow) == expected


def test_the_doctor_also_sees_a_drop_that_is_aimed_at_the_mesh():
    aimed = table("ACCEPT", ["INPUT -p udp -m udp --dport 51820 -j DROP"])
    assert verdicts(aimed, "INPUT", TUNNEL, narrow=True) == {"drop"}
    assert verdicts(aimed, "INPUT", INSIDE, narrow=True) == {"accept"}


@given(st.lists(st.sampled_from([rule for _, rules, _, _ in CASES for rule in rules])))
def test_an_accept_in_front_lifts_whatever_follows(rules):
    assert verdicts(table("DROP", ["INPUT -i mesh0 -j ACCEPT", *rules]), "INPUT", INSIDE) == {
        "accept"
    }
