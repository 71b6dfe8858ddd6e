"""Classes and pools, and references that arrive in any order."""

from tests.support.waiting import eventually

ALL = {"all": True}
OPERATOR = "--as=system:serviceaccount:nodemesh-system:nodemesh"


def rule(name, source):
    return {"name": name, "from": source, "to": ALL}


def sources(agent):
    """Whom each of a host's firewall rules lets in."""
    rules = agent.document["firewall"].get("rules", {})
    return {name: rule["sources"] for name, rule in rules.items()}


def nodes(agent):
    return {name: "".join(sorted(group["nodes"])) for name, group in sources(agent).items()}


def test_a_cluster_waits_for_its_nodes_and_a_node_for_its_pool_and_class(team):
    team.add_cluster()
    team.wait_cluster("Pending", Ready="False")
    assert team.condition("nodeclusters", "mesh", "Ready")["reason"] == "NoNodes"
    agents = [team.agent(name).connect() for name in "ab"]
    team.add_node("a", pool="edge")
    team.add_node("b", nodeClass="big")
    for name, field in (("a", "spec.pool is edge"), ("b", "spec.nodeClass is big")):
        team.wait_node(name, "Error", Stalled=None)
        assert field in team.condition("nodes", name, "Ready")["message"]
    assert [agent.commands() for agent in agents] == [[], []]

    team.edit_cluster(pools={"edge": {}}, nodeClasses={"big": {}})
    team.wait_active(2)


def test_unknown_names_open_nothing_and_clear_when_they_arrive(team):
    rules = [
        rule("pool", {"pools": ["edge"], "roles": ["worker"]}),
        rule("class", {"nodeClasses": ["big"]}),
        rule("service", {"services": ["web"]}),
    ]
    policies = {"p": {"to": "api", "from": ["web"]}}
    a, _ = team.simulated_mesh("ab", firewall={"rules": rules}, mtlsPolicies=policies)
    team.wait_cluster("Active", ReferencesResolved="False")
    message = team.condition("nodeclusters", "mesh", "ReferencesResolved")["message"]
    for part in ("pool edge", "class big", "rules[2].from.services", "p.to", "p.from"):
        assert part in message
    assert sources(a).keys() == {"service"}
    assert not any(sources(a)["service"].get(key) for key in ("nodes", "everyone"))

    team.edit_cluster(pools={"edge": {"nodeClass": "big"}}, nodeClasses={"big": {}})
    team.edit_node("b", pool="edge")
    for name in ("web", "api"):
        team.add_service(name, command=["x"], ports=[{"name": "http", "port": 80}])
    team.wait_cluster("Active", ReferencesResolved="True")
    eventually(lambda: list(sources(a).get("pool", {}).get("nodes", ())) == ["b"])


def test_a_member_whose_pool_is_unknown_does_not_fall_back_to_being_a_worker(team):
    rules = [rule("workers", {"roles": ["worker"]})]
    pools = {"core": {"role": "control-plane"}}
    a, _ = team.simulated_mesh("ab", firewall={"rules": rules}, pools=pools)
    team.edit_node("b", pool="core")
    eventually(lambda: nodes(a) == {"workers": "a"})
    team.edit_cluster(pools=None)
    team.wait_node("b", "Error")
    team.edit_cluster(firewall={"rules": [*rules, rule("later", {"nodes": ["a"]})]})
    eventually(lambda: "later" in nodes(a))
    assert (nodes(a)["workers"], a.peers) == ("a", ["b"])


def test_a_node_wins_over_its_pool_and_that_over_its_class_whose_edits_reach_them(team):
    rules = [
        rule("role", {"roles": ["control-plane"]}),
        rule("label", {"matchLabels": {"disk": "ssd"}}),
    ]
    fast = {"role": "control-plane", "labels": {"disk": "ssd"}, "ingress": True}
    slow = {"role": "worker", "labels": {"disk": "hdd"}, "ingress": False}
    pools = {"plain": {"nodeClass": "big"}, "own": {"nodeClass": "big", **slow}}
    a, _, _ = team.simulated_mesh(firewall={"rules": rules}, nodeClasses={"big": fast}, pools=pools)
    team.edit_node("a", pool="plain")
    team.edit_node("b", pool="own")
    own = {"pool": "own", "role": "control-plane", "ingress": True}
    team.patch("nodes", "c", {"metadata": {"labels": {"disk": "ssd"}}, "spec": own})

    def chosen():
        members = a.document["members"]
        ingress = "".join(name for name in sorted(members) if members[name].get("ingress"))
        return {*nodes(a).values(), ingress}, len(nodes(a))

    eventually(lambda: chosen() == ({"ac"}, 2))
    team.edit_cluster(nodeClasses={"big": slow})
    eventually(lambda: chosen() == ({"c"}, 2))


def test_the_operator_writes_no_config_map_of_a_team_but_the_state(team):
    def write(verb, name, labels, *user):
        metadata = f"{{name: {name}, labels: {labels}}}"
        body = f"apiVersion: v1\nkind: ConfigMap\nmetadata: {metadata}\ndata: {{a: {verb}}}"
        return team.kubectl(verb, "-f-", *user, stdin=body, check=False).stderr

    state = "{nodemesh.io/state: x}"
    assert write("create", "theirs", "{}") == ""
    assert write("create", "x-state", state, OPERATOR) == ""
    assert write("replace", "x-state", state, OPERATOR) == ""
    for attempt in (
        ("create", "other", "{}"),
        ("replace", "theirs", state),
        ("replace", "x-state", "{}"),
    ):
        assert "nodemesh-state-only" in write(*attempt, OPERATOR)
