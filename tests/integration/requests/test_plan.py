"""`plan` against what then happens."""

import copy
import json
import random

from tests.support.programs import EVERYONE, web
from tests.support.team import manifest, one_line_error
from tests.support.waiting import eventually

NAMES = "abcd"


def write(path, objects):
    path.write_text("\n".join(json.dumps(manifest(*key, spec)) for key, spec in objects.items()))
    return path


def plan(team, file, *flags):
    done = team.cli("plan", file, "-ojson", *flags)
    assert done.returncode == 0, done.stderr
    (forecast,) = json.loads(done.stdout)
    return forecast


def edit(rng, objects):
    """Keeps `a` a member, and at work."""
    cluster, node = objects["NodeCluster", "mesh"], objects["Node", rng.choice(NAMES[1:])]
    service = ("NodeService", rng.choice(["web", "api"]))
    match rng.choice(["member", "ingress", "maintenance", "rule", "service", "service", "drop"]):
        case "member":
            node.pop("cluster") if "cluster" in node else node.update(cluster="mesh")
        case "ingress" | "maintenance" as field:
            node[field] = not node.get(field)
        case "rule":
            ports, to = [{"port": rng.choice([22, 80])}], {"nodes": rng.sample(NAMES, 2)}
            cluster["firewall"] = {
                "rules": [{"name": "open", "from": EVERYONE, "to": to, "ports": ports}]
            }
        case "service":
            spec = web(greeting=rng.choice("xy"), replicas=rng.randint(1, 3), drainTime="1s")
            objects[service] = {"cluster": "mesh", **spec}
        case "drop":
            objects.pop(service, None)


def at_rest(team, agents):
    """What each host holds, once nothing moves any more."""

    def check():
        for found in team.list("nodes") + team.list("nodeservices") + team.list("nodeclusters"):
            ready = team.condition(f"{found['kind'].lower()}s", found["metadata"]["name"], "Ready")
            assert ready
            assert ready["observedGeneration"] == found["metadata"]["generation"]
            assert ready["status"] == "True" or ready["reason"] == "TooFewNodes"
            assert all(i["ready"] and i["updated"] for i in found["status"].get("instances", ()))
        revision = team.cluster()["desiredRevision"]
        assert all(team.node(a.name)["appliedRevision"] == revision for a in agents if a.document)
        return revision, {agent.name: copy.deepcopy(agent.document) for agent in agents}

    return eventually(lambda: (first := check()) == check() and first)


def happened(name, old, new):
    def running(document):
        workloads = document.get("private", {}).get("duties", {}).values()
        return {workload["service"]: workload["program"] for workload in workloads}

    def opened(document):
        return document.get("firewall", {}).get("rules", {}).get("open")

    was, now = running(old), running(new)
    fronts = [bool(d and d["members"][name].get("ingress")) for d in (old, new)]
    facts = {
        ("join", ""): new and not old,
        ("leave", ""): old and not new,
        ("ingress", "starts"): fronts == [False, True],
        ("ingress", "stops"): new and fronts == [True, False],
        ("firewall", "open"): new and opened(old) != opened(new),
        **{("start", s): s not in was for s in now},
        **{("stop", s): s not in now for s in was},
        **{("replace", s): was[s] != now[s] for s in was.keys() & now.keys()},
    }
    return {(*fact, name) for fact, holds in facts.items() if holds}


def test_a_plan_agrees_with_what_then_happens(team, tmp_path):
    rng, agents = random.Random(2), [team.agent(name).connect() for name in NAMES]
    objects = {("NodeCluster", "mesh"): {}, **{("Node", n): {"cluster": "mesh"} for n in NAMES}}
    revision, before = 0, {name: {} for name in NAMES}
    for _ in range(6):
        eventually(lambda: all(agent.socket for agent in agents))
        file = write(tmp_path / "mesh.json", objects)
        forecast = plan(team, file, "--prune")
        # One at a time, each would be planned for alone.
        if revision:
            team.edit_cluster(suspend=True)
            team.wait("nodeclusters", "mesh", Suspended="True")
        paused = objects | {
            ("NodeCluster", "mesh"): {**objects["NodeCluster", "mesh"], "suspend": True}
        }
        team.kubectl("apply", "-f", write(tmp_path / "paused.json", paused))
        for service in team.list("nodeservices"):
            if ("NodeService", service["metadata"]["name"]) not in objects:
                team.delete("nodeservices", service["metadata"]["name"])
        for kind, name in objects:
            team.wait(f"{kind.lower()}s", name)
        team.edit_cluster(suspend=False)
        new_revision, after = at_rest(team, agents)

        facts = set().union(*(happened(name, before[name], after[name]) for name in NAMES))
        foreseen = {
            (effect["kind"], effect["subject"], host)
            for effect in forecast["effects"]
            for host in effect.get("hosts", ())
            if effect["kind"] not in ("files", "maintenance")
        }
        assert foreseen == facts, forecast
        assert forecast["newRevision"] == (new_revision > revision)
        revision, before = new_revision, after
        for _ in range(3):
            edit(rng, objects)


def test_a_plan_warns_and_changes_and_reveals_nothing(kube, team, tmp_path):
    agents = team.simulated_mesh()
    team.add_secret("key", {"value": "hunter2"})
    source = {"secretKeyRef": {"name": "key", "key": "value"}}
    job = {"cluster": "mesh", "selector": {"nodes": ["a"]}, "revision": "1", "apply": ["/bin/true"]}
    objects = {
        ("NodeCluster", "mesh"): {"quorum": {"initialPeers": ["a"]}},
        ("NodeCluster", "other"): {},
        ("Node", "a"): {"cluster": "mesh", "role": "control-plane"},
        ("Node", "c"): {},
        ("NodeService", "web"): {
            "cluster": "mesh",
            **web(env=[{"name": "K", "valueFrom": source}]),
        },
        ("HostDeployment", "patch"): job,
    }

    def stored():
        kept = (kube.call("GET", p, "nodemesh-system")["items"] for p in ("configmaps", "secrets"))
        ours = (found for items in kept for found in items if team.namespace in json.dumps(found))
        return sorted((o["metadata"]["name"], o["metadata"]["resourceVersion"]) for o in ours)

    before = stored()
    said = team.cli("plan", write(tmp_path / "next.json", objects)).stdout
    assert "WARNING c: LEAVES the mesh" in said
    assert "WARNING a: a quorum is founded" in said
    assert "WARNING a: the deployment patch runs as root" in said
    assert "a: the service web starts" in said
    assert "hunter2" not in said + json.dumps(team.history())
    assert stored() == before
    assert [agent.commands() for agent in agents] == [[], [], []]


def test_a_plan_counts_on_the_secrets_and_keys_in_its_files(team, tmp_path):
    team.simulated_mesh()
    team.add_secret("old", {"first": "hunter2"})
    keys = {"old": "second", "new": "value"}
    env = [{"name": n, "valueFrom": {"secretKeyRef": {"name": n, "key": keys[n]}}} for n in keys]
    ingress = {"hosts": ["shop.test"], "tls": {"mode": "Secret", "secretName": "new"}}
    objects = {
        ("Node", "a"): {"cluster": "mesh", "ingress": True},
        ("NodeService", "web"): {"cluster": "mesh", **web(env=env, ingress=ingress)},
    }
    file, secrets = write(tmp_path / "web.json", objects), tmp_path / "secrets.json"

    def said(label):
        items = [
            {
                "apiVersion": "v1",
                "kind": "Secret",
                "metadata": {"name": name, "labels": {label: "true"}},
                "stringData": {key: "hunter2"},
            }
            for name, key in keys.items()
        ]
        secrets.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))
        done = team.cli("plan", file, secrets)
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert "WARNING NodeService web: the Secret" in said("other")
    labelled = said("nodemesh.io/expose")
    assert "the service web starts" in labelled
    assert "WARNING" not in labelled

    staged = {("NodeCluster", "mesh"): {"rollout": {"canaries": 1}, "network": {"mtu": 1300}}}
    effects = plan(team, write(tmp_path / "staged.json", staged))["effects"]
    assert [(e["kind"], e["hosts"]) for e in effects] == [("canary", ["a"]), ("network", [*"abc"])]

    lost = write(tmp_path / "lost.json", {("Node", "a"): {"cluster": "mseh"}})
    assert "mseh, which would not exist" in one_line_error(team.cli("plan", lost))
    misspelt = team.cli("plan", write(tmp_path / "typo.json", {("Node", "a"): {"clustr": "mesh"}}))
    assert misspelt.returncode == 1
    assert "did you mean cluster?" in misspelt.stderr
