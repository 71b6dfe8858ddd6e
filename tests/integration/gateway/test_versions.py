"""An agent of an earlier or a later release than the operator's."""

from msgspec.structs import replace

from tests.support.waiting import eventually


def speaking(agent, oldest, newest=0):
    hello = agent._hello
    agent._hello = lambda: replace(hello(), protocol=oldest, newest_protocol=newest)
    return agent.connect()


def test_an_agent_is_admitted_if_it_shares_a_protocol_version_with_the_operator(team):
    shared = speaking(team.agent("a"), 1), speaking(team.agent("b"), 2, 9)
    later = speaking(team.agent("c"), 8, 9)
    eventually(lambda: all(agent.connections for agent in shared))
    assert "upgrade the operator first" in eventually(lambda: later.refusal)


def test_an_unknown_notice_is_ignored_and_an_unknown_answer_fails_only_its_command(team):
    (a,) = team.simulated_mesh("a")
    a.send(b'{"type": "Weather", "wind": 3}')
    a.tamper = lambda answer: b'{"type": "Postponed", "id": %d}' % answer.id
    team.open_port(22)
    assert "cannot read the agent's answer Postponed" in team.wait_node("a", "Error")["error"]
    assert a.connections == 1
