"""An agent's memory with a firewall at its stated limits."""

import re
from pathlib import Path

from tests.benchmarks.figures import hold, record
from tests.support.rulesets import rules_at_the_limits
from tests.support.waiting import eventually


def peak_mb(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def test_a_firewall_at_its_limits(team, rack):
    _, b = rack.mesh("ab")
    figures = {"agent_peak_before_mb": peak_mb(b.agent.pid)}
    rules = rules_at_the_limits("a", "b")
    for count in (256, 255, 256):
        team.edit_cluster(firewall={"rules": rules[:count]})
        team.wait_active(2)
    b.sh("nft flush ruleset")
    eventually(lambda: "repaired:" in b.agent_log())
    figures["agent_peak_mb"] = peak_mb(b.agent.pid)
    b.restart_agent()
    team.edit_cluster(firewall={"rules": rules[1:]})
    team.wait_active(2)
    figures["restarted_agent_peak_mb"] = peak_mb(b.agent.pid)
    record("firewall", figures)
    hold(figures, agent_peak_mb=80, restarted_agent_peak_mb=80)
