"""Where a service's instances run, and the next step of its rollout."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from ipaddress import IPv4Address
from itertools import islice

from msgspec.structs import replace

from nodemesh.api.node import NodeStatus
from nodemesh.api.service import NodeServiceSpec
from nodemesh.planning.core.records import Membership, Placed, ServiceRecord
from nodemesh.planning.core.selectors import matches
from nodemesh.planning.services.strategy import observed, stops_first
from nodemesh.planning.status.conditions import Problem
from nodemesh.protocol import codec, steps
from nodemesh.protocol.report import InstanceState, Report
from nodemesh.protocol.services import MAX_INSTANCES_PER_NODE, STOP_SECONDS
from nodemesh.protocol.steps import Permission

_REPLACING = {"command", "env", "ports", "health_check"}
# An older agent drops an instance from its report when it begins to stop it, and not at the end.
_UNREPORTED_STOP = timedelta(seconds=STOP_SECONDS + 2)


@dataclass(frozen=True)
class HostView:
    member: Membership
    report: Report | None = None  # While its agent is connected.
    offline_since: datetime | None = None
    status: NodeStatus | None = None

    def lacks(self, revision: int, step: str) -> bool:
        """Whether it is connected, and has yet to apply the revision to this step and to DNS."""
        if self.report is None or self.status is None:
            return False
        attempt = self.status.failed_attempt
        if attempt and {step, steps.DNS} <= set(attempt.verified_steps):
            return (attempt.revision or 0) < revision
        return (self.status.applied_revision or 0) < revision


@dataclass
class Fleet:
    """The hosts, and the room that all services together take up on them."""

    hosts: Mapping[str, HostView]
    now: datetime
    next_revision: int = 0
    load: Counter[str] = field(default_factory=Counter)
    taken: set[IPv4Address] = field(default_factory=set)

    def occupy(self, placed: Placed) -> None:
        self.load[placed.node] += 1
        self.taken.add(placed.address)

    def state(self, key: str, placed: Placed) -> InstanceState | None:
        report = self.hosts[placed.node].report
        return report.instances.get(key) if report else None

    def has_room(self, node: str) -> bool:
        return self.load[node] < MAX_INSTANCES_PER_NODE

    def holds(self, placed: Placed) -> bool:
        host = self.hosts.get(placed.node)
        return host is not None and (
            placed.address in host.member.workload_cidr or placed.address == host.member.address
        )


@dataclass(frozen=True)
class Schedule:
    record: ServiceRecord
    wanted: int
    candidates: int  # Nodes that match and allow it.
    recheck: datetime | None  # When time alone will change the result.
    homes: tuple[str, ...] = ()  # The nodes that are to run it. There may be too few.
    lagging: tuple[str, ...] = ()  # The nodes for which the rollout waits.
    problem: Problem | None = None  # Why the next step could not be recorded.


def version_of(spec: NodeServiceSpec, restart: str | None) -> str:
    """Changes when instances must be replaced, and not when a release adds a field."""
    parts = spec.model_dump(mode="json", include=_REPLACING, exclude_defaults=True)
    return hashlib.sha256(codec.encode([parts, spec.http_port, restart])).hexdigest()[:10]


def instance_id(service: str, placed: Placed) -> str:
    return hashlib.sha256(codec.encode([service, placed])).hexdigest()[:10]


def pruned(record: ServiceRecord) -> ServiceRecord:
    """Drop the earlier specs that no instance runs."""
    in_use = {record.version, *(placed.version for placed in record.instances.values())}
    return replace(record, versions={v: s for v, s in record.versions.items() if v in in_use})


def _name_external(name: str, record: ServiceRecord, nodes: list[str], fleet: Fleet) -> Schedule:
    instances = {}
    for node in nodes:
        placed = Placed(node, record.version, fleet.hosts[node].member.address)
        if (key := instance_id(name, placed)) not in record.instances and fleet.has_room(node):
            fleet.occupy(placed)
        elif key not in record.instances:
            continue
        instances[key] = placed
    return Schedule(
        pruned(replace(record, instances=instances)), len(nodes), len(nodes), None, tuple(nodes)
    )


class _Step:
    """One round for a service that nodemesh runs."""

    def __init__(self, name: str, record: ServiceRecord, spec: NodeServiceSpec, fleet: Fleet):
        self._name, self._version, self._spec, self._fleet = name, record.version, spec, fleet
        self.instances = {
            key: self._observed(key, p) for key, p in record.instances.items() if fleet.holds(p)
        }
        self.data_nodes = set(record.data_nodes)
        self.deadlines: list[datetime] = []

    def _observed(self, key: str, placed: Placed) -> Placed:
        if placed.waiting:  # No host knows it yet, so it can follow the spec.
            return replace(placed, version=self._version)
        return observed(placed, self._fleet.hosts[placed.node].report, key)

    def await_routers(self, routers: Set[tuple[str, str]]) -> tuple[str, ...]:
        """Return the nodes that cannot send requests to a new instance yet."""
        lagging, hosts = set(), self._fleet.hosts
        for key, placed in self._active().items():
            if not placed.pending_revision:
                continue
            behind = {
                node
                for node, step in routers
                if node in hosts and hosts[node].lacks(placed.pending_revision, step)
            }
            report = hosts[placed.node].report
            if report and self._name in report.service_errors.get(steps.MTLS, {}):
                behind.add(placed.node)
            if not behind:
                self.instances[key] = replace(placed, pending_revision=0)
            lagging |= behind
        return tuple(sorted(lagging))

    def _serves(self, key: str) -> bool:
        return bool(self._ready(key)) and not self.instances[key].pending_revision

    def _stops_first(self, placed: Placed) -> bool:
        """A host that is lost can stop nothing, and is not waited for."""
        return stops_first(self._spec, placed) and not (placed.waiting or self._lost(placed.node))

    def _due(self, when: datetime) -> bool:
        if when > self._fleet.now:
            self.deadlines.append(when)
        return when <= self._fleet.now

    def _active(self) -> dict[str, Placed]:
        return {key: placed for key, placed in self.instances.items() if not placed.retiring}

    def _ready(self, key: str) -> bool | None:
        state = self._fleet.state(key, self.instances[key])
        return state.ready if state else None

    def _connected(self, node: str) -> bool:
        return self._fleet.hosts[node].report is not None

    def _lost(self, node: str) -> bool:
        since = self._fleet.hosts[node].offline_since
        return since is not None and self._due(since + self._spec.reschedule_after)

    def choose_homes(self, candidates: list[str], pinned: list[str], wanted: int) -> list[str]:
        """Nodes keep what they have, so a new node moves nothing."""
        fleet, holders = self._fleet, {placed.node for placed in self._active().values()}
        healthy = {placed.node for key, placed in self._active().items() if self._ready(key)}

        def rank(node: str) -> tuple[int, int, str]:
            if node in pinned:
                return 0, 0, node
            if self._lost(node):
                return 5, 0, node
            if node in healthy:
                return 1, 0, node
            if node in self.data_nodes:
                return 2, node not in holders, node
            return (3, 0, node) if node in holders else (4, fleet.load[node], node)

        usable = (
            node
            for node in candidates
            if node in holders or node in pinned or (self._connected(node) and fleet.has_room(node))
        )
        return sorted(usable, key=rank)[:wanted]

    def retire(self, homes: list[str], wanted: int) -> None:
        """Take out what is no longer needed, but nothing before its successor can be reached."""
        active = self._active()
        served = {p.node for key, p in active.items() if self._serves(key)}
        covered = {p.node for k, p in active.items() if self._serves(k) and self._current(p)}
        places = set(homes)
        stand_ins: set[str] = set()  # Nodes that are no longer homes, and fill in for one.
        members = {p.node: self._fleet.hosts[p.node].member for p in active.values()}
        resting = {node for node, member in members.items() if member.traits.maintenance}
        ordered = sorted(
            active.items(),
            key=lambda i: (not self._ready(i[0]), not self._serves(i[0]), i[1].node in resting),
        )
        for key, placed in ordered:
            useful = self._ready(key) is not False
            if placed.waiting and placed.node not in places:
                del self.instances[key]
                continue
            if placed.node in places:
                keep = self._current(placed) or (useful and placed.node not in covered)
                covered |= set() if self._current(placed) or not keep else {placed.node}
            else:
                # One that is not ready may recover, so it stays while there is no other home.
                filled = len(places & served if useful else places) + len(stand_ins)
                allowed = Permission.SERVICES in members[placed.node].permissions
                # A node in maintenance may be switched off, so others serve alone if they can.
                needed = min(wanted, len(places) or 1) if placed.node in resting else wanted
                keep = filled < needed and placed.node not in stand_ins and (useful or allowed)
                stand_ins |= {placed.node} if keep else set()
            if not keep:
                self.instances[key] = replace(placed, retiring=True)

    def drain(self) -> None:
        """The clock starts when an instance's host has withdrawn it, or cannot be asked."""
        for key, placed in list(self.instances.items()):
            if not placed.retiring:
                continue
            state = self._fleet.state(key, placed)
            if placed.withdrawn is None and (state is None or state.retiring):
                placed = self.instances[key] = replace(placed, withdrawn=self._fleet.now)
            if placed.withdrawn and self._due(placed.withdrawn + self._spec.drain_time):
                if self._stops_first(placed):
                    self._await_stop(key, placed)
                else:
                    del self.instances[key]

    def _await_stop(self, key: str, placed: Placed) -> None:
        """It stays on record until its host has stopped it, for successors to wait for."""
        gone = placed.dismissed and self._connected(placed.node) and self._ready(key) is None
        vanished = (placed.vanished or self._fleet.now) if gone else None
        self.instances[key] = replace(placed, dismissed=True, vanished=vanished)
        if vanished and (not placed.unobserved or self._due(vanished + _UNREPORTED_STOP)):
            del self.instances[key]

    def start(self, homes: list[str]) -> None:
        """Fill empty homes at once, and replace outdated instances one at a time."""
        active, places = self._active(), set(homes)
        occupied = {placed.node for placed in active.values()}
        current = {k: p for k, p in active.items() if self._current(p) and p.node in places}
        busy = len(active) < len(self.instances) or any(
            self._connected(placed.node) and not self._serves(key)
            for key, placed in current.items()
        )
        lacking = places - {placed.node for placed in current.values()}
        for node in sorted(lacking, key=lambda node: (node in occupied, node)):
            if self._connected(node) and self._fleet.has_room(node):
                if not (busy and node in occupied):
                    self._place(node)
                busy = True

    def make_way(self, homes: list[str], wanted: int) -> None:
        """Retire what must stop before its successor starts, once that has a place."""
        active, places = self._active(), set(homes)
        succeeded = {p.node for p in active.values() if self._current(p)} & places
        stand_ins = [key for key, placed in active.items() if placed.node not in places]
        filled = {placed.node for placed in active.values()} & places
        surplus = len(filled) + len(stand_ins) - wanted
        moving = [key for key in stand_ins if self._stops_first(active[key])][: max(surplus, 0)]
        for key, placed in active.items():
            replaced = placed.node in succeeded and not self._current(placed)
            if key in moving or (replaced and self._stops_first(placed)):
                self.instances[key] = replace(placed, retiring=True)

    def release(self, homes: list[str], revision: int) -> None:
        """Let each new instance start, unless one that it takes over from has yet to stop."""
        stopping = {p.node for p in self.instances.values() if p.retiring and self._stops_first(p)}
        if stopping <= set(homes):
            for key, placed in self.instances.items():
                if placed.waiting and placed.node not in stopping:
                    self.instances[key] = replace(placed, waiting=False, pending_revision=revision)

    def note_data_nodes(self, wanted: int) -> None:
        """Earlier ones are forgotten only once the service is healthy without them."""
        serving = [placed for key, placed in self._active().items() if self._ready(key)]
        if len(serving) == len(self.instances) == wanted > 0:
            self.data_nodes.clear()
        self.data_nodes |= {p.node for p in serving if stops_first(self._spec, p)}

    def _current(self, placed: Placed) -> bool:
        return placed.version == self._version

    def _place(self, node: str) -> None:
        # The range's first address is its gateway.
        addresses = islice(self._fleet.hosts[node].member.workload_cidr.hosts(), 1, None)
        placed = Placed(
            node, self._version, next(a for a in addresses if a not in self._fleet.taken)
        )
        self._fleet.occupy(placed)
        data = next((p.data for p in self.instances.values() if p.node == node and p.data), "")
        key = instance_id(self._name, placed)
        self.instances[key] = replace(placed, data=data, inherited=bool(data), waiting=True)


def schedule(
    name: str,
    record: ServiceRecord,
    spec: NodeServiceSpec,
    fleet: Fleet,
    routers: Set[tuple[str, str]],
    *,
    may_start: bool,
) -> Schedule:
    """`fleet` must already count every recorded instance of every service.

    `routers` has each node that passes requests on to the service, with the step that does so.
    """
    members = {
        n: host.member for n, host in fleet.hosts.items() if not host.member.traits.maintenance
    }
    if spec.external:
        if not any(matches(spec.external, n, h.member.traits) for n, h in fleet.hosts.items()):
            # A selector that matches nobody is a mistake, and must not take the name out of DNS.
            kept = {key: placed for key, placed in record.instances.items() if fleet.holds(placed)}
            return Schedule(pruned(replace(record, instances=kept)), 0, 0, None)
        selected = sorted(n for n, m in members.items() if matches(spec.external, n, m.traits))
        return _name_external(name, record, selected, fleet)

    willing = {n: m.traits for n, m in members.items() if Permission.SERVICES in m.permissions}
    pinned = [node for node, traits in willing.items() if name in traits.services]
    candidates = [
        node
        for node, traits in willing.items()
        if node in pinned or spec.placement is None or matches(spec.placement, node, traits)
    ]
    wanted = spec.replicas and max(spec.replicas, len(pinned))
    step = _Step(name, record, spec, fleet)
    lagging = step.await_routers(routers)
    homes = step.choose_homes(candidates, pinned, wanted)
    step.retire(homes, wanted)
    step.drain()
    if may_start:
        step.start(homes)
        step.make_way(homes, wanted)
        step.release(homes, fleet.next_revision if routers and record.instances else 0)
    step.note_data_nodes(wanted)
    record = replace(record, instances=step.instances, data_nodes=tuple(sorted(step.data_nodes)))
    recheck = min(step.deadlines, default=None)
    return Schedule(pruned(record), wanted, len(candidates), recheck, tuple(homes), lagging)
