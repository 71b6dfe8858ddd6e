"""Compares two plans of a cluster, and says which hosts would change, and how."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime

from msgspec.structs import replace

from nodemesh.api.cluster import NodeClusterSpec
from nodemesh.api.firewall import Action, Firewall
from nodemesh.api.service import Strategy, StrategyStatus
from nodemesh.planning.core.desired import Plan
from nodemesh.planning.core.records import InstanceRecord, ServiceRecord
from nodemesh.planning.quorum.record import is_candidate
from nodemesh.planning.quorum.steps import RaftMember, Step, Wait, next_step
from nodemesh.planning.services import strategy
from nodemesh.planning.services.exposed import Secrets
from nodemesh.planning.services.scheduling import Hosts, HostView
from nodemesh.planning.services.view import schedule_all, specs_of
from nodemesh.protocol.documents import CONFIG_FILE
from nodemesh.protocol.forecast import Effect
from nodemesh.protocol.mesh import Member
from nodemesh.protocol.report import InstanceState, Report
from nodemesh.protocol.steps import BGP

_LISTED = 100
_ROUNDS = 6
_QUORUM_STEPS = 40
_QUORUM_WORDS = {
    "add": "is added to the quorum as a learner",
    "promote": "becomes a voter",
    "remove": "is removed from the quorum",
    "transfer": "takes over as the quorum's leader",
}


def effect(
    kind: str, subject: str, text: str, hosts: Iterable[str] = (), *, warning: bool = False
) -> Effect:
    names = sorted(set(hosts))
    return Effect(kind, subject, text, tuple(names[:_LISTED]), len(names[_LISTED:]), warning)


def rolled_out(
    records: Mapping[str, ServiceRecord],
    hosts: Hosts,
    secrets: Secrets,
    now: datetime,
    cluster: NodeClusterSpec,
) -> dict[str, ServiceRecord]:
    """Run the scheduler until nothing changes, as if each instance were healthy at once."""
    targets = {n: s.targets for n, s in schedule_all(records, hosts, secrets, now, cluster).items()}
    for _ in range(_ROUNDS):
        states: dict[str, dict[str, InstanceState]] = {name: {} for name in hosts}
        renewed = {}
        for name, record in records.items():
            # A new version takes an old one's place on the same node.
            instances = {
                key: replace(placed, version=record.version, waiting=False)
                if placed.node in targets[name]
                else placed
                for key, placed in record.instances.items()
                if not placed.retiring and placed.node in hosts
            }
            renewed[name] = replace(record, instances=instances)
            for key, placed in instances.items():
                states[placed.node][key] = InstanceState(ready=True)
        healthy = {
            name: HostView(h.member, Report(instances=states[name])) if h.report else h
            for name, h in hosts.items()
        }
        schedules = schedule_all(renewed, healthy, secrets, now, cluster)
        records = {name: schedule.record for name, schedule in schedules.items()}
        if records == renewed:
            break
    return dict(records)


def _versions(record: ServiceRecord | None) -> dict[str, str]:
    placed = record.instances.values() if record else ()
    return {instance.node: instance.version for instance in placed if not instance.retiring}


def _choices(
    before: ServiceRecord, after: ServiceRecord, nodes: set[str]
) -> Iterator[tuple[StrategyStatus, list[str]]]:
    """Group these nodes by the strategy with which their instances are replaced."""
    spec = specs_of(after)[after.version]
    alike: defaultdict[str, list[InstanceRecord]] = defaultdict(list)
    for placed in before.instances.values():
        if placed.node in nodes and not placed.retiring:
            alike[strategy.choose(spec, [placed]).reason].append(placed)
    for _, group in sorted(alike.items()):
        yield strategy.choose(spec, group), [placed.node for placed in group]


def of_services(
    before: Mapping[str, ServiceRecord], after: Mapping[str, ServiceRecord]
) -> Iterator[Effect]:
    for name in sorted(before.keys() | after.keys()):
        old, new = _versions(before.get(name)), _versions(after.get(name))
        kept = old.keys() & new.keys()
        if old and not new:
            text = f"the service {name} stops, and no instance of it is left"
            yield effect("stop", name, text, old, warning=True)
            continue
        starting, stopping = new.keys() - kept, old.keys() - kept
        if starting:
            yield effect("start", name, f"the service {name} starts", starting)
        if replaced := {node for node in kept if old[node] != new[node]}:
            external = specs_of(after[name])[after[name].version].external
            for choice, hosts in _choices(before[name], after[name], replaced):
                way = "" if external else f": {choice.message}"
                text = f"the service {name} is replaced, one at a time{way}"
                harmless = bool(external) or choice.reason in strategy.HARMLESS
                yield effect("replace", name, text, hosts, warning=not harmless)
        if stopping and starting:
            for choice, hosts in _choices(before[name], after[name], stopping):
                text, first = f"the service {name} stops", choice.type is Strategy.RECREATE
                if first:
                    text += f" and moves WITHOUT the files that it has there: {choice.message}"
                yield effect("stop", name, text, hosts, warning=first)
        elif stopping:
            yield effect("stop", name, f"the service {name} stops", stopping)


def _changes(before: Plan | None, after: Plan) -> defaultdict[str, set[str]]:
    """For each place in the views, the hosts that are told something new there."""
    changes = defaultdict(set)
    for name in (name for name, member in after.desired.members.items() if member.via is None):
        old = before.desired.views.of(name).sections if before else {}
        new = after.desired.views.of(name).sections
        for place in old.keys() | new.keys():
            if place not in old or place not in new or old[place].digest != new[place].digest:
                changes[place].add(name)
    return changes


def _of_firewall(
    old: Firewall, new: Firewall, changes: Mapping[str, set[str]], everyone: Iterable[str]
) -> Iterator[Effect]:
    if old.default_action is not new.default_action:
        fate = "let in" if new.default_action is Action.ALLOW else "dropped"
        text = f"traffic that no rule allows is now {fate}"
        yield effect("firewall", "defaultAction", text, everyone, warning=True)
    if set(old.container_interfaces) != set(new.container_interfaces):
        yield effect("firewall", "settings", "the firewall's settings change", everyone)
    was, now = ({rule.name for rule in firewall.rules} for firewall in (old, new))
    for name in sorted(was | now):
        if hosts := changes.get(f"firewall/rules/{name}"):
            verb = "is added" if name not in was else "changes" if name in now else "is removed"
            yield effect("firewall", name, f"the rule {name} {verb}", hosts)


def _of_peers(old: Mapping[str, Member], new: Mapping[str, Member]) -> Iterator[Effect]:
    pairs = {name: (old.get(name), member) for name, member in new.items()}
    if joining := [name for name, (was, _) in pairs.items() if was is None]:
        yield effect("join", "", "joins the mesh, and becomes every host's peer", joining)
    if changed := [
        n for n, (was, m) in pairs.items() if was and replace(was, ingress=m.ingress) != m
    ]:
        yield effect("peer", "", "its key, endpoint, routes or relaying change", changed)
    for serves, verb in ((True, "starts"), (False, "stops")):
        if hosts := [
            name
            for name, (was, member) in pairs.items()
            if bool(was and was.ingress) != member.ingress and member.ingress == serves
        ]:
            yield effect("ingress", verb, f"ingress {verb}", hosts)


def _of_settings(
    old: NodeClusterSpec, new: NodeClusterSpec, everyone: Iterable[str]
) -> Iterator[Effect]:
    for name in ("port", "mtu"):  # The others cannot change.
        if (was := getattr(old.network, name)) != (now := getattr(new.network, name)):
            text = f"the tunnel's {name} changes from {was or 'automatic'} to {now or 'automatic'}"
            yield effect("network", name, text, everyone)
    if old.dns.domain != new.dns.domain:
        text = f"every name moves from {old.dns.domain} to {new.dns.domain}"
        yield effect("dns", "domain", text, everyone, warning=True)


def of_hosts(before: Plan | None, after: Plan) -> Iterator[Effect]:
    old = before.spec if before else after.spec.but(firewall=after.spec.firewall.but(rules=()))
    peers, members = before.desired.members if before else {}, after.desired.members
    changes = _changes(before, after)
    yield from _of_peers(peers, members)
    yield from _of_settings(old, after.spec, members)
    ingress_nodes = {name for name, member in members.items() if member.ingress}
    plans = [plan for plan in (before, after) if plan]
    speakers = {n for p in plans for n in members if BGP in p.desired.views.of(n).requirements}
    candidates = [
        ("bgp", "", "the BGP sessions change", changes["bgp"] & speakers),
        ("acme", "", "the ACME settings change", changes["acme"]),
    ]
    for name, schedule in sorted(after.schedules.items()):
        sites = changes[f"services/{name}/site"] & ingress_nodes
        proxies = changes[f"services/{name}/policy"] & _versions(schedule.record).keys()
        candidates.append(("site", name, f"the ingress of {name} changes", sites))
        candidates.append(("mtls", name, f"the mTLS policy of {name} changes", proxies))
    yield from (effect(kind, name, text, hosts) for kind, name, text, hosts in candidates if hosts)
    yield from _of_firewall(old.firewall, after.spec.firewall, changes, members)
    if rewritten := changes[f"private/files/{CONFIG_FILE}"] & peers.keys():
        yield effect("files", "", f"{CONFIG_FILE} is rewritten", rewritten)


def of_problems(before: Plan | None, after: Plan) -> Iterator[Effect]:
    def problems(plan: Plan | None) -> dict[str, str]:
        if plan is None:
            return {}
        return {
            **{f"Node {name}": p.message for name, p in plan.node_problems.items()},
            **{f"NodeService {name}": p.message for name, p in plan.service_problems.items()},
            **{f"NodeCluster {line.partition(':')[0]}": line for line in plan.broken_references},
            **({"NodeCluster": plan.problem.message} if plan.problem else {}),
        }

    known = problems(before)
    for subject, message in problems(after).items():
        if known.get(subject) != message:
            yield effect("problem", subject, f"{subject}: {message}", warning=True)


def _quorum_steps(before: Plan, hosts: Hosts, limit: int) -> Iterator[Effect]:
    """Follows the quorum's own planner to its end, as if each step succeeded."""
    if (planned := before.quorum) is None:
        return
    wanted = {name for name, host in hosts.items() if is_candidate(host)}
    able = {n for n in wanted if hosts[n].report and not hosts[n].member.traits.maintenance}
    founders = before.spec.quorum.initial_peers if before.spec.quorum else ()
    status = planned.status
    is_learner = dict.fromkeys(status.voters, False) | dict.fromkeys(status.learners, True)
    leader, healthy = status.leader or "", {*planned.healthy, *status.learners}
    for _ in range(_QUORUM_STEPS):
        members = [
            RaftMember(n, n, learns, n in healthy, n in wanted, True, founder=n in founders)
            for n, learns in is_learner.items()
        ]
        spares = sorted(able - is_learner.keys(), key=lambda name: (name not in founders, name))
        step = next_step(members, leader, spares, limit)
        if isinstance(step, Wait):
            yield effect("quorum", "wait", f"the quorum must wait: {step.message}", warning=True)
        if not isinstance(step, Step):
            return
        yield effect("quorum", step.verb, _QUORUM_WORDS[step.verb], [step.name], warning=True)
        if step.verb == "remove":
            del is_learner[step.name]
        elif step.verb == "transfer":
            leader = step.name
        else:
            is_learner[step.name] = step.verb == "add"
            healthy.add(step.name)


def of_quorum(before: Plan | None, after: Plan, hosts: Hosts) -> Iterator[Effect]:
    old, new = before.spec.quorum if before else None, after.spec.quorum
    voters = before.quorum.status.voters if before and before.quorum else ()
    if new and old is None:
        yield effect("quorum", "found", "a quorum is founded", new.initial_peers, warning=True)
    elif old and new is None:
        yield effect("quorum", "stop", "the quorum stops", voters, warning=True)
    elif before and new and voters:
        if old != new:
            yield effect("quorum", "settings", "the quorum's settings change", voters, warning=True)
        yield from _quorum_steps(before, hosts, new.max_voters)
