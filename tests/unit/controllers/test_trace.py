"""Whole traces, with agents whose answers the test sets: laptops, shared names and limits."""

import asyncio
from collections import defaultdict
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from nodemesh.api.base import Key
from nodemesh.controllers.requests.trace import Trace
from nodemesh.planning.core.records import InstanceRecord
from nodemesh.protocol import codec, messages
from nodemesh.protocol.diagnosis import MAX_ENDS, Attempt, Connection, Explanation, ProbeResult
from tests.support.doctor import MEMBERS, SERVICES, Planned

OPEN = {"firewall": {"defaultAction": "Allow"}}


class Agents:
    """Every name has the given addresses, and every attempt has the given outcome."""

    def __init__(self, addresses=(), outcome="connected"):
        self._addresses, self._attempt = tuple(map(str, addresses)), Attempt(outcome, "mesh")
        self.tried, self.largest_answer = [], 0

    def session(self, node):
        return None

    def report(self, node):
        return None

    async def ask(self, node, build, expected, timeout):
        answer = self._answer(build(1))
        self.largest_answer = max(self.largest_answer, len(codec.encode(answer)))
        return answer

    def _answer(self, command):
        match command:
            case messages.Probe(query=query):
                self.tried += [(query.instance, address) for address in query.addresses]
                attempts = dict.fromkeys(query.addresses, self._attempt)
                return messages.Probed(1, ProbeResult(self._addresses, attempts=attempts))
            case messages.Explain(packets=packets):
                seen = Explanation("the nftables table inet theirs blocks it".ljust(300, "."))
                return messages.Explained(1, (seen,) * len(packets))
            case messages.Examine():
                return messages.Examined(1, ())
        return messages.Pong(1)


def trace(planned, source, to, agents=None, **kinds):
    nodes = defaultdict(lambda: SimpleNamespace(membership=None))
    store = SimpleNamespace(nodes={}, records=SimpleNamespace(nodes=nodes))
    asked = Connection(to, 80, "tcp", **kinds)
    return asyncio.run(Trace(store, agents or Agents(), planned, Key("t", source), asked).run())


def said(findings, result):
    return "\n".join(finding.message for finding in findings if finding.result == result)


@pytest.mark.parametrize("to", ["n1", "db"])
def test_a_laptop_is_judged_by_the_rules_alone_and_told_so(to):
    found = trace(Planned(OPEN), "n3", to)
    assert said(found, "fail") == ""
    assert "not tried, and judged by the rules alone: n3 is external" in said(found, "note")
    assert "no rule allows" in said(trace(Planned({}), "n3", to), "fail")


@pytest.mark.parametrize("to", ["198.51.100.7", "192.168.7.5", "far.example.test"])
def test_a_laptop_does_not_pass_where_no_rule_was_judged(to):
    assert "cannot tell: n3 is external" in said(trace(Planned(OPEN), "n3", to), "fail")


@pytest.mark.parametrize(
    ("source", "kinds", "taken_as", "noted"),
    [
        ("n1", {}, "node", True),
        ("n1", {"target_kind": "service"}, "service", False),
        ("outer", {"source_kind": "service"}, "service", True),
        ("outer", {"source_kind": "service", "target_kind": "node"}, "node", False),
    ],
)
def test_a_name_of_both_a_node_and_a_service_is_taken_as_is_said(source, kinds, taken_as, noted):
    planned, agents = Planned(OPEN, SERVICES | {"n2": SERVICES["db"]}), Agents()
    notes = said(trace(planned, source, "n2", agents, **kinds), "note")
    assert (f"a node and a service, and --to is taken as the {taken_as}" in notes) == noted
    directory = planned.directory
    meant = [directory.node("n2")] if taken_as == "node" else directory.instances("n2")
    assert {address for _, address in agents.tried} == {str(end.address) for end in meant}


def crowded(count):
    """A cluster in which `web` has this many instances on one host, and their addresses."""
    addresses = [MEMBERS["n1"].workload_cidr[10 + number] for number in range(count)]
    instances = {f"{n:0>10}": InstanceRecord("n1", "v", at) for n, at in enumerate(addresses)}
    return Planned(OPEN, {"web": replace(SERVICES["web"], instances=instances)}), addresses


@pytest.mark.parametrize("count", [MAX_ENDS, MAX_ENDS + 1])
def test_a_trace_that_leaves_instances_untried_does_not_pass(count):
    planned, addresses = crowded(count)
    agents = Agents(addresses)
    failed = said(trace(planned, "web", "web", agents, source_kind="service"), "fail")
    assert len(agents.tried) == MAX_ENDS**2
    assert failed.splitlines() == [
        f"cannot tell: there are {count} {what}, and only {MAX_ENDS} are tried"
        for what in ("instances to try from", "addresses")
        if count > MAX_ENDS
    ]


def test_the_answer_about_many_failures_fits_in_a_message():
    planned, addresses = crowded(MAX_ENDS)
    agents = Agents(addresses, "silent")
    failed = said(trace(planned, "web", "web", agents, source_kind="service"), "fail")
    assert "inet theirs blocks it" in failed.splitlines()[0]
    assert agents.largest_answer < messages.MAX_AGENT_MESSAGE
