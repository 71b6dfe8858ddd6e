"""Gives hosts to whatever disrupts them, and keeps each until it has recovered."""

from collections.abc import Collection, Iterable, Set
from dataclasses import dataclass, field
from datetime import datetime

from msgspec.structs import replace

from nodemesh.planning.disruption import progress
from nodemesh.planning.disruption.fleet import Fleet
from nodemesh.planning.disruption.record import Disruption, DisruptionRecord, Stage
from nodemesh.planning.disruption.verdict import Impact, Judge, Verdict

# The record is one ConfigMap, which holds at most 1 MiB.
MAX_TAKEN = 500


@dataclass(frozen=True)
class Limit:
    """At most this many of the hosts may be taken or recovering, whoever took them."""

    name: str
    hosts: Set[str]
    max_unavailable: int


@dataclass
class Turn:
    """What one call of `Budget.start` has decided."""

    started: list[str] = field(default_factory=list)  # The work may begin on these.
    draining: dict[str, str] = field(default_factory=dict)  # What each still waits for.
    held_back: dict[str, str] = field(default_factory=dict)  # Why each other one must wait.

    @property
    def waiting(self) -> str | None:
        """One sentence for a status."""
        draining = (f"{node} is being drained: {why}" for node, why in self.draining.items())
        held_back = (f"{node} waits: {why}" for node, why in self.held_back.items())
        return next(draining, None) or next(held_back, None)


class Budget:
    """In each round, an owner says which hosts it keeps, and then asks to start on others.

    An owner is named in words that fit a sentence, such as "the deployment os".
    """

    def __init__(self, fleet: Fleet, record: DisruptionRecord, now: datetime) -> None:
        self.fleet, self._now = fleet, now
        self.taken = {node: entry for node, entry in record.hosts.items() if node in fleet.hosts}
        self._judge = Judge(fleet, self.taken)
        for node, entry in list(self.taken.items()):
            if entry.stage is Stage.RECOVERING:
                self._release(node)

    @property
    def record(self) -> DisruptionRecord:
        return DisruptionRecord(dict(self.taken))

    def ask(self, node: str, impact: Impact) -> Verdict:
        """Whether the cluster can spare the host now. This takes nothing."""
        return self._judge.verdict(node, impact)

    def keep(self, owner: str, in_progress: Collection[str]) -> None:
        """The owner's work goes on on these hosts, and has ended on all its others."""
        for node in self._hosts_of(owner):
            if self.taken[node].stage is Stage.WORKING and node not in in_progress:
                self._release(node)
        for node in in_progress:  # An earlier release, or a lost record, left these unrecorded.
            if node in self.fleet.hosts and node not in self.taken:
                self._take(node, owner, Stage.WORKING, drain=False)

    def start(
        self, owner: str, candidates: Iterable[str], impact: Impact, limits: Iterable[Limit] = ()
    ) -> Turn:
        """Take the candidates that can be spared, in their order. A drain takes several calls.

        A drain is called off once its host is no longer among the candidates.
        """
        candidates, limits, turn = list(candidates), list(limits), Turn()
        for node in self._hosts_of(owner):
            if self.taken[node].preparing and not (impact is Impact.DRAIN and node in candidates):
                self._release(node)
        for node in candidates:
            entry = self.taken.get(node)
            if not (entry and entry.owner == owner and entry.preparing):
                if obstacle := self._obstacle(node, impact, limits):
                    turn.held_back[node] = obstacle
                    continue
                drain = impact is Impact.DRAIN
                self._take(node, owner, Stage.FINISHING_JOBS if drain else Stage.WORKING, drain=drain)
            if self.taken[node].preparing and (cause := self._drain(node)):
                turn.draining[node] = cause
            else:
                turn.started.append(node)
        return turn

    def recovering(self, owner: str) -> list[str]:
        """What each of the hosts that the owner has finished with still waits for."""
        entries = ((node, self.taken[node]) for node in self._hosts_of(owner))
        return [
            progress.unrecovered(self.fleet, node, entry)
            for node, entry in entries
            if entry.stage is Stage.RECOVERING
        ]

    def _hosts_of(self, owner: str) -> list[str]:
        return sorted(node for node, entry in self.taken.items() if entry.owner == owner)

    def _take(self, node: str, owner: str, stage: Stage, *, drain: bool) -> None:
        """A host that is still recovering may be taken again, since that may be what mends it."""
        earlier = self.taken[node].awaited if node in self.taken else {}
        awaited = dict.fromkeys([*earlier, *self.fleet.healthy_duties(node)])
        self.taken[node] = Disruption(owner, stage, drain, awaited)

    def _release(self, node: str) -> None:
        entry = replace(self.taken.pop(node), stage=Stage.RECOVERING)
        if rest := progress.recovered(self.fleet, node, entry, self._now):
            self.taken[node] = rest

    def _absence(self, node: str) -> str | None:
        host = self.fleet.hosts[node]
        if host.report is None:
            return "it is not connected"
        return None if host.liveness else "it has not joined the mesh yet"

    def _obstacle(self, node: str, impact: Impact, limits: list[Limit]) -> str | None:
        entry = self.taken.get(node)
        if absence := self._absence(node):
            return absence
        if entry and entry.stage is not Stage.RECOVERING:
            return f"it is taken by {entry.owner}"
        if node in self.fleet.updating:
            return "a deployment is running there"
        if entry is None and len(self.taken) >= MAX_TAKEN:
            return f"{MAX_TAKEN} hosts are taken or recovering, which is the most at one time"
        reached = (self._reached(limit, node) for limit in limits if node in limit.hosts)
        return next(filter(None, reached), None) or self.ask(node, impact).wait

    def _reached(self, limit: Limit, node: str) -> str | None:
        updating = self.fleet.updating
        unavailable = {n for n in (*self.taken, *updating) if n in limit.hosts}
        recovering = {
            n for n in unavailable if n not in updating and self.taken[n].stage is Stage.RECOVERING
        }
        # Taking a recovering host again adds none, so such hosts do not wait for each other.
        counted = unavailable - recovering if node in recovering else unavailable
        if len(counted) < limit.max_unavailable:
            return None
        if first := min(counted & recovering, default=None):
            return progress.unrecovered(self.fleet, first, self.taken[first])
        return f"maxUnavailable of {limit.name} is reached"

    def _drain(self, node: str) -> str | None:
        """Move the drain on, and return what it still waits for."""
        entry = self.taken[node]
        if entry.stage is Stage.FINISHING_JOBS:
            if cause := progress.unfinished_jobs(self.fleet, node):
                return cause
            entry = self.taken[node] = replace(entry, stage=Stage.DRAINING)
        # The quorum or the ingress may have lost another node while the drain took its time.
        cause = self._absence(node) or progress.undrained(self.fleet, node)
        if cause := cause or self.ask(node, Impact.REBOOT).wait:
            return cause
        self.taken[node] = replace(entry, stage=Stage.WORKING)
        return None
