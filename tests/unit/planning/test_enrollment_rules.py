"""Which rule a host falls under."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodemesh.api.fleet import EnrollmentRule, HostMatch
from nodemesh.errors import NodemeshError
from nodemesh.planning.node.enrollment import Claim, choose, mismatch

MATCH = HostMatch.model_validate(
    {"hostnamePrefix": "app-", "sourceCIDRs": ["192.0.2.0/24"], "macPrefixes": ["0A:00", "0c"]}
)
HOST = {"hostname": "App-1", "macs": ["02:00:00:00:00:01", "0a:00:00:00:00:01"]}


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({}, None),
        ({"source": "::ffff:192.0.2.7"}, None),
        ({"hostname": "my-app-1"}, "does not begin with app-"),
        ({"source": "192.0.3.7"}, "sourceCIDRs"),
        ({"source": "::c000:207"}, "sourceCIDRs"),
        ({"source": None}, "sourceCIDRs"),
        ({"macs": ["02:0a:00:00:00:01"]}, "macPrefixes"),
        ({"macs": []}, "macPrefixes"),
    ],
)
def test_every_given_key_must_hold(changes, reason):
    found = mismatch(MATCH, Claim.of(**HOST | {"source": "192.0.2.7"} | changes))
    assert reason in found if reason else found is None


@given(st.dictionaries(st.sampled_from("abcde"), st.integers(-2, 2), min_size=1))
def test_the_highest_priority_and_then_the_first_name_wins_whatever_the_token(priorities):
    rules = {name: EnrollmentRule(match=MATCH, priority=p) for name, p in priorities.items()}
    claim = Claim.of(**HOST, source="192.0.2.7")
    winner = min(name for name in rules if priorities[name] == max(priorities.values()))
    assert choose(rules, list(rules), claim) == winner
    with pytest.raises(NodemeshError, match=f"falls under the enrollment rule {winner}"):
        choose(rules, sorted(rules.keys() - {winner}), claim)
