"""What lies between two plans of a cluster: which hosts are touched, and how."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime

from msgspec.structs import replace

from nodemesh.api.cluster import NodeClusterSpec
from nodemesh.api.service import Strategy
from nodemesh.planning.core.desired import Plan
from nodemesh.planning.core.records import Placed, ServiceRecord
from nodemesh.planning.quorum import steps as quorum_steps
from nodemesh.planning.quorum.record import is_candidate
from nodemesh.planning.services import strategy
from nodemesh.planning.services.exposed import Secrets
from nodemesh.planning.services.scheduling import HostView
from nodemesh.planning.services.view import schedule_all, specs_of
from nodemesh.protocol.forecast import Effect
from nodemesh.protocol.mesh import Mesh, Rule
from nodemesh.protocol.report import InstanceState, Report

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
    hosts: Mapping[str, HostView],
    secrets: Secrets,
    now: datetime,
    cluster: NodeClusterSpec,
) -> dict[str, ServiceRecord]:
    """Where the scheduler comes to rest, if each instance gets healthy. Time is skipped."""
    homes = {n: s.homes for n, s in schedule_all(records, hosts, secrets, now, cluster).items()}
    for _ in range(_ROUNDS):
        states: dict[str, dict[str, InstanceState]] = {name: {} for name in hosts}
        renewed = {}
        for name, record in records.items():
            # A new version takes an old one's place on the same node.
            instances = {
                key: replace(placed, version=record.version, waiting=False)
                if placed.node in homes[name]
                else placed
                for key, placed in record.instances.items()
                if not placed.retiring and placed.node in hosts
            }
            renewed[name] = replace(record, instances=instances)
            for key, placed in instances.items():
                states[placed.node][key] = InstanceState(ready=True)
        healthy = {
            name: _reporting(host, states[name]) if host.report else host
            for name, host in hosts.items()
        }
        schedules = schedule_all(renewed, healthy, secrets, now, cluster)
        records = {name: schedule.record for name, schedule in schedules.items()}
        if records == renewed:
            break
    return dict(records)


def _reporting(host: HostView, states: dict[str, InstanceState]) -> HostView:
    return HostView(host.member, Report(instances=states), host.offline_since)


def _versions(record: ServiceRecord | None) -> dict[str, str]:
    placed = record.instances.values() if record else ()
    return {instance.node: instance.version for instance in placed if not instance.retiring}


def _choices(
    before: ServiceRecord, after: ServiceRecord, nodes: set[str]
) -> Iterator[tuple[strategy.Choice, list[str]]]:
    """The ways in which the instances on these nodes give way, each with its nodes."""
    spec = specs_of(after)[after.version]
    alike: defaultdict[strategy.Reason, list[Placed]] = defaultdict(list)
    for placed in before.instances.values():
        if placed.node in nodes and not placed.retiring:
            alike[strategy.choose(spec, [placed]).reason].append(placed)
    for _, group in sorted(alike.items()):
        yield strategy.choose(spec, group), [placed.node for placed in group]


def _replacements(
    name: str, before: ServiceRecord, after: ServiceRecord, nodes: set[str]
) -> Iterator[Effect]:
    for choice, hosts in _choices(before, after, nodes):
        way = "" if specs_of(after)[after.version].external else f": {choice.message}"
        text = f"the service {name} is replaced, one at a time{way}"
        yield effect("replace", name, text, hosts, warning=bool(way) and choice.risky)


def _moves(
    name: str, before: ServiceRecord, after: ServiceRecord, nodes: set[str]
) -> Iterator[Effect]:
    for choice, hosts in _choices(before, after, nodes):
        text, first = f"the service {name} stops", choice.strategy is Strategy.RECREATE
        if first:
            text += f" and moves WITHOUT the files that it has there: {choice.message}"
        yield effect("stop", name, text, hosts, warning=first)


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
            yield from _replacements(name, before[name], after[name], replaced)
        if stopping and starting:
            yield from _moves(name, before[name], after[name], stopping)
        elif stopping:
            yield effect("stop", name, f"the service {name} stops", stopping)


def _targets(rule: Rule | None, mesh: Mesh) -> set[str]:
    if rule is None:
        return set()
    named = (mesh.services[name] for name in rule.targets.services if name in mesh.services)
    hosts = {instance.node for service in named for instance in service.instances.values()}
    gates = mesh.bgp.speakers if mesh.bgp and rule.sources.cidrs else ()
    for name, member in mesh.members.items():
        routed = any(lan.overlaps(block) for lan in member.routes for block in rule.targets.cidrs)
        if routed or name in rule.targets:
            hosts.add(member.via or name)
    return {*hosts, *gates}


def _of_firewall(old: Mesh, new: Mesh) -> Iterator[Effect]:
    was, now = old.firewall, new.firewall
    if was.allow_all != now.allow_all:
        text = f"traffic that no rule allows is now {'let in' if now.allow_all else 'dropped'}"
        yield effect("firewall", "defaultAction", text, new.members, warning=True)
    if replace(was, allow_all=now.allow_all, rules=now.rules) != now:
        yield effect("firewall", "settings", "the firewall's settings change", new.members)
    for name in sorted(was.rules.keys() | now.rules.keys()):
        before, after = was.rules.get(name), now.rules.get(name)
        if before != after:
            verb = "is added" if before is None else "is removed" if after is None else "changes"
            hosts = (_targets(before, old) | _targets(after, new)) & new.members.keys()
            yield effect("firewall", name, f"the rule {name} {verb}", hosts)


def _of_peers(old: Mesh, new: Mesh) -> Iterator[Effect]:
    pairs = {n: (old.members.get(n), member) for n, member in new.members.items()}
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


def _of_settings(old: Mesh, new: Mesh) -> Iterator[Effect]:
    for name in new.network.__struct_fields__:
        if (was := getattr(old.network, name)) != (now := getattr(new.network, name)):
            text = f"the tunnel's {name} changes from {was or 'automatic'} to {now or 'automatic'}"
            yield effect("network", name, text, new.members)
    if old.domain != new.domain:
        text = f"every name moves from {old.domain} to {new.domain}"
        yield effect("dns", "domain", text, new.members, warning=True)
    if old.bgp != new.bgp:
        speakers = (name for bgp in (old.bgp, new.bgp) if bgp for name in bgp.speakers)
        yield effect("bgp", "", "the BGP sessions change", speakers)
    fronts = [name for name, member in new.members.items() if member.ingress]
    if old.acme != new.acme:
        yield effect("acme", "", "the ACME settings change", fronts)
    for name, service in sorted(new.services.items()):
        earlier = old.services.get(name)
        if service.site != (earlier and earlier.site):
            yield effect("site", name, f"the ingress of {name} changes", fronts)
        if service.policy != (earlier and earlier.policy):
            hosts = (instance.node for instance in service.instances.values())
            yield effect("mtls", name, f"the mTLS policy of {name} changes", hosts)


def of_hosts(before: Plan | None, after: Plan) -> Iterator[Effect]:
    new = after.desired.mesh
    if before is None:
        empty = replace(new, members={}, services={}, bgp=None, acme=None)
        old = replace(empty, firewall=replace(new.firewall, rules={}))
    else:
        old = before.desired.mesh
    yield from (*_of_peers(old, new), *_of_settings(old, new), *_of_firewall(old, new))
    if before and (
        rewritten := [
            name
            for name in old.members.keys() & new.members.keys()
            if before.desired.private(name).files != after.desired.private(name).files
        ]
    ):
        yield effect("files", "", "cluster-config.json is rewritten", rewritten)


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


def _quorum_steps(before: Plan, hosts: Mapping[str, HostView], limit: int) -> Iterator[Effect]:
    """Follows the quorum's own planner to its end, as if each step succeeded."""
    verdict = before.quorum
    if verdict is None:
        return
    wanted = {name for name, host in hosts.items() if is_candidate(host)}
    able = {n for n in wanted if hosts[n].report and not hosts[n].member.traits.maintenance}
    founders = before.spec.quorum.initial_peers if before.spec.quorum else ()
    seats = dict.fromkeys(verdict.status.voters, False) | dict.fromkeys(
        verdict.status.learners, True
    )
    leader, healthy = (
        verdict.status.leader or "",
        set(verdict.healthy) | set(verdict.status.learners),
    )
    for _ in range(_QUORUM_STEPS):
        members = [
            quorum_steps.RaftMember(
                n, n, learns, n in healthy, n in wanted, True, founder=n in founders
            )
            for n, learns in seats.items()
        ]
        spares = sorted(able - seats.keys(), key=lambda name: (name not in founders, name))
        step = quorum_steps.next_step(members, leader, spares, limit)
        if isinstance(step, quorum_steps.Wait):
            yield effect("quorum", "wait", f"the quorum must wait: {step.message}", warning=True)
        if not isinstance(step, quorum_steps.Step):
            return
        yield effect("quorum", step.verb, _QUORUM_WORDS[step.verb], [step.name], warning=True)
        if step.verb == "remove":
            del seats[step.name]
        elif step.verb == "transfer":
            leader = step.name
        else:
            seats[step.name] = step.verb == "add"
            healthy.add(step.name)


def of_quorum(before: Plan | None, after: Plan, hosts: Mapping[str, HostView]) -> Iterator[Effect]:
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
