"""Where a service's instances run, and the next step of its rollout."""

from collections.abc import Set
from datetime import datetime, timedelta

from msgspec.structs import replace

from nodemesh.api.selector import Selector
from nodemesh.api.service import NodeServiceSpec
from nodemesh.planning.core.records import InstanceRecord, ServiceRecord
from nodemesh.planning.core.selectors import matches
from nodemesh.planning.services import images
from nodemesh.planning.services.capacity import Capacity, Claim
from nodemesh.planning.services.scheduling import Schedule, instance_id
from nodemesh.planning.services.strategy import observed, stops_first
from nodemesh.protocol import steps
from nodemesh.protocol.programs import STOP_SECONDS
from nodemesh.protocol.report import InstanceState
from nodemesh.protocol.steps import Permission

# An older agent drops an instance from its report when it begins to stop it, and not at the end.
_UNREPORTED_STOP = timedelta(seconds=STOP_SECONDS + 2)


def schedule_external(
    name: str, record: ServiceRecord, selector: Selector, capacity: Capacity
) -> Schedule:
    matching = {
        n: h.member for n, h in capacity.hosts.items() if matches(selector, n, h.member.traits)
    }
    if not matching:  # That is a mistake, and must not take the name out of DNS.
        return Schedule(record)
    nodes, instances = sorted(n for n, m in matching.items() if not m.traits.maintenance), {}
    for node in nodes:
        placed = InstanceRecord(node, record.version, matching[node].address)
        if (key := instance_id(name, placed)) in record.instances:
            instances[key] = placed
        elif capacity.has_room(node):
            capacity.occupy(Claim(node, placed.address))
            instances[key] = placed
    record = replace(record, instances=instances)
    return Schedule(record, len(nodes), len(nodes), targets=tuple(nodes))


class _Scheduler:
    """Takes one step for a service that nodemesh runs."""

    def __init__(
        self,
        name: str,
        record: ServiceRecord,
        spec: NodeServiceSpec,
        capacity: Capacity,
        now: datetime,
        next_revision: int,
    ):
        self._record, self._next_revision = record, next_revision
        self._name, self._version, self._spec = name, record.version, spec
        self._capacity, self._hosts, self._now = capacity, capacity.hosts, now
        self.instances = {key: self._observed(key, p) for key, p in record.instances.items()}
        self._data_nodes = record.data_nodes
        self.deadlines: list[datetime] = []

    def _observed(self, key: str, placed: InstanceRecord) -> InstanceRecord:
        if placed.waiting:  # No host knows it yet, so it can follow the spec.
            return replace(placed, version=self._version)
        return observed(placed, self._hosts[placed.node].report, key)

    def await_routers(self, routers: Set[tuple[str, str]]) -> tuple[str, ...]:
        """Return the nodes that cannot send requests to a new instance yet."""
        lagging, hosts = set(), self._hosts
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

    def _stops_first(self, placed: InstanceRecord) -> bool:
        """A host that is lost can stop nothing, and is not waited for."""
        return stops_first(self._spec, placed) and not (placed.waiting or self._lost(placed.node))

    def _due(self, when: datetime) -> bool:
        if when > self._now:
            self.deadlines.append(when)
        return when <= self._now

    def _active(self) -> dict[str, InstanceRecord]:
        return {key: placed for key, placed in self.instances.items() if not placed.retiring}

    def _state(self, key: str) -> InstanceState | None:
        report = self._hosts[self.instances[key].node].report
        return report.instances.get(key) if report else None

    def _ready(self, key: str) -> bool | None:
        return state.ready if (state := self._state(key)) else None

    def _connected(self, node: str) -> bool:
        return self._hosts[node].report is not None

    def _lost(self, node: str) -> bool:
        since = self._hosts[node].offline_since
        return since is not None and self._due(since + self._spec.reschedule_after)

    def choose_targets(self, candidates: list[str], pinned: list[str], wanted: int) -> list[str]:
        """Nodes keep what they have, so a new node moves nothing."""
        capacity, occupied = self._capacity, {placed.node for placed in self._active().values()}
        healthy = {placed.node for key, placed in self._active().items() if self._ready(key)}

        def rank(node: str) -> tuple[int, int, str]:
            if node in pinned:
                return 0, 0, node
            if self._lost(node):
                return 5, 0, node
            if node in healthy:
                return 1, 0, node
            if node in self._data_nodes:
                return 2, node not in occupied, node
            return (3, 0, node) if node in occupied else (4, capacity.load[node], node)

        usable = (
            node
            for node in candidates
            if node in occupied
            or node in pinned
            or (self._connected(node) and capacity.has_room(node))
        )
        return sorted(usable, key=rank)[:wanted]

    def retire(self, targets: list[str], wanted: int) -> None:
        """Take out what is no longer needed, but nothing before its successor can be reached."""
        active = self._active()
        served = {p.node for key, p in active.items() if self._serves(key)}
        covered = {p.node for k, p in active.items() if self._serves(k) and self._current(p)}
        chosen = set(targets)
        substitutes: set[str] = set()  # They are no targets, and serve in place of one.

        def preference(key: str) -> tuple[bool, bool, bool]:
            maintenance = self._hosts[active[key].node].member.traits.maintenance
            return not self._ready(key), not self._serves(key), maintenance

        for key in sorted(active, key=preference):
            placed, useful = active[key], self._ready(key) is not False
            if placed.waiting and placed.node not in chosen:
                del self.instances[key]
                continue
            if placed.node in chosen:
                keep = self._current(placed) or (useful and placed.node not in covered)
                covered |= {placed.node} if keep and not self._current(placed) else set()
            else:
                # One that is not ready may recover, so it stays while there is no other target.
                filled = len(chosen & served if useful else chosen) + len(substitutes)
                member = self._hosts[placed.node].member
                allowed = Permission.SERVICES in member.permissions
                # A node in maintenance may be switched off, so others serve alone if they can.
                needed = min(wanted, len(chosen) or 1) if member.traits.maintenance else wanted
                keep = filled < needed and placed.node not in substitutes and (useful or allowed)
                substitutes |= {placed.node} if keep else set()
            if not keep:
                self.instances[key] = replace(placed, retiring=True)

    def drain(self) -> None:
        """The clock starts when an instance's host has withdrawn it, or cannot be asked."""
        for key, placed in list(self.instances.items()):
            if not placed.retiring:
                continue
            state = self._state(key)
            if placed.withdrawn is None and (state is None or state.retiring):
                placed = self.instances[key] = replace(placed, withdrawn=self._now)
            if placed.withdrawn and self._due(placed.withdrawn + self._spec.drain_time):
                if self._stops_first(placed):
                    self._await_stop(key, placed)
                else:
                    del self.instances[key]

    def _await_stop(self, key: str, placed: InstanceRecord) -> None:
        """It stays on record until its host has stopped it, for successors to wait for."""
        gone = placed.dismissed and self._connected(placed.node) and self._ready(key) is None
        vanished = (placed.vanished or self._now) if gone else None
        self.instances[key] = replace(placed, dismissed=True, vanished=vanished)
        if vanished and (not placed.unobserved or self._due(vanished + _UNREPORTED_STOP)):
            del self.instances[key]

    def start(self, targets: list[str]) -> None:
        """Fill empty targets at once, and replace outdated instances one at a time."""
        active, chosen = self._active(), set(targets)
        occupied = {placed.node for placed in active.values()}
        current = {k: p for k, p in active.items() if self._current(p) and p.node in chosen}
        busy = len(active) < len(self.instances) or any(
            self._connected(placed.node) and not self._serves(key)
            for key, placed in current.items()
        )
        lacking = chosen - {placed.node for placed in current.values()}
        for node in sorted(lacking, key=lambda node: (node in occupied, node)):
            if self._connected(node) and self._capacity.has_room(node):
                if not (busy and node in occupied):
                    self._place(node)
                busy = True

    def retire_before_start(self, targets: list[str], wanted: int) -> None:
        """Retire what must stop before its successor starts, once that has a place."""
        active, chosen = self._active(), set(targets)
        succeeded = {
            p.node for p in active.values() if self._current(p) and self._has_image(p.node)
        } & chosen
        substitutes = [key for key, placed in active.items() if placed.node not in chosen]
        filled = {placed.node for placed in active.values()} & chosen
        surplus = len(filled) + len(substitutes) - wanted
        moving = [key for key in substitutes if self._stops_first(active[key])][: max(surplus, 0)]
        for key, placed in active.items():
            replaced = placed.node in succeeded and not self._current(placed)
            if key in moving or (replaced and self._stops_first(placed)):
                self.instances[key] = replace(placed, retiring=True)

    def allow_starts(self, targets: list[str], *, await_routers: bool) -> None:
        """Let each new instance start, unless one that it takes over from has yet to stop."""
        stopping = {p.node for p in self.instances.values() if p.retiring and self._stops_first(p)}
        revision = self._next_revision if await_routers else 0
        if stopping <= set(targets):
            for key, placed in self.instances.items():
                if placed.waiting and placed.node not in stopping and self._has_image(placed.node):
                    self.instances[key] = replace(placed, waiting=False, pending_revision=revision)

    def data_nodes(self, wanted: int) -> tuple[str, ...]:
        """Earlier ones are forgotten only once the service is healthy without them."""
        serving = [placed for key, placed in self._active().items() if self._ready(key)]
        earlier = () if len(serving) == len(self.instances) == wanted > 0 else self._data_nodes
        return tuple(sorted({*earlier, *(p.node for p in serving if stops_first(self._spec, p))}))

    def _has_image(self, node: str) -> bool:
        return images.is_on(self._hosts[node].report, self._record, self._version)

    def _current(self, placed: InstanceRecord) -> bool:
        return placed.version == self._version

    def _place(self, node: str) -> None:
        address = next(self._capacity.free_addresses(node))
        placed = InstanceRecord(node, self._version, address)
        self._capacity.occupy(Claim.of(node, address, self._spec))
        data = next((p.data for p in self.instances.values() if p.node == node and p.data), "")
        key = instance_id(self._name, placed)
        self.instances[key] = replace(placed, data=data, inherited=bool(data), waiting=True)


def schedule(
    name: str,
    record: ServiceRecord,
    spec: NodeServiceSpec,
    capacity: Capacity,
    routers: Set[tuple[str, str]],
    now: datetime,
    next_revision: int,
    *,
    may_start: bool,
) -> Schedule:
    """`capacity` must already count every recorded instance of every service.

    `routers` has each node that passes requests on to the service, with the step that does so.
    """
    allowing = {
        node: host.member.traits
        for node, host in capacity.hosts.items()
        if Permission.SERVICES in host.member.permissions and not host.member.traits.maintenance
    }
    pinned = [node for node, traits in allowing.items() if name in traits.services]
    candidates = [
        node
        for node, traits in allowing.items()
        if node in pinned or spec.placement is None or matches(spec.placement, node, traits)
    ]
    wanted = spec.replicas and max(spec.replicas, len(pinned))
    record = images.pinned(record, capacity.hosts)
    scheduler = _Scheduler(name, record, spec, capacity, now, next_revision)
    lagging = scheduler.await_routers(routers)
    targets = scheduler.choose_targets(candidates, pinned, wanted)
    scheduler.retire(targets, wanted)
    scheduler.drain()
    if may_start:
        scheduler.start(targets)
        scheduler.retire_before_start(targets, wanted)
        scheduler.allow_starts(targets, await_routers=bool(routers and record.instances))
    record = replace(record, instances=scheduler.instances, data_nodes=scheduler.data_nodes(wanted))
    record = replace(record, pulling=images.pullers(record, capacity.hosts, targets))
    recheck = min(scheduler.deadlines, default=None)
    return Schedule(record, wanted, len(candidates), recheck, tuple(targets), lagging)
