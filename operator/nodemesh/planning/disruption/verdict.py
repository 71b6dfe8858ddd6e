"""Whether the services, the ingress and the quorum can do without one host."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from nodemesh.errors import some
from nodemesh.planning.disruption.fleet import Fleet, Service
from nodemesh.planning.disruption.record import INGRESS, QUORUM, Disruption, Stage
from nodemesh.planning.quorum.steps import majority
from nodemesh.planning.services import strategy


class Impact(Enum):
    RESTART = auto()  # The agent or one of its daemons restarts, and instances keep running.
    REBOOT = auto()  # Everything on the host may stop.
    DRAIN = auto()  # The same, after its instances have been handed over.


class Objection(NamedTuple):
    """A reason not to take a host. With `loss`, no other host could stand in, however healthy."""

    message: str
    blocks: bool = True
    loss: bool = False


@dataclass(frozen=True)
class Verdict:
    wait: str | None = None  # Why the host must not be taken now. None means go.
    losses: tuple[str, ...] = ()  # What cannot be spared, and so is down while the host is.


@dataclass(frozen=True)
class Judge:
    fleet: Fleet
    taken: Mapping[str, Disruption]

    def verdict(self, node: str, impact: Impact) -> Verdict:
        objections = list(self.objections(node, impact))
        # What will not pass by itself is named first.
        blocking = sorted((o for o in objections if o.blocks), key=lambda o: not o.loss)
        losses = tuple(objection.message for objection in objections if objection.loss)
        return Verdict(blocking[0].message if blocking else None, losses)

    def objections(self, node: str, impact: Impact) -> Iterator[Objection]:
        yield from self.of_quorum(node, impact)
        for service in self.fleet.services_on(node):
            if objection := self.of_service(service, node, impact):
                yield objection
        yield from self.of_ingress(node, impact)
        for name, service in self.fleet.services.items():
            hook = service.record.running_hook
            if hook and hook.node == node and impact is not Impact.RESTART:
                yield Objection(f"the beforeRollout of {name} is running there")

    def disrupted(self, node: str, duty: str) -> str | None:
        """How something else keeps the host from this duty for now."""
        taken = self.taken.get(node)
        if taken and taken.stage is not Stage.RECOVERING:
            return f"{node} is taken by {taken.owner}"
        if node in self.fleet.updating:
            return f"{node} runs a deployment"
        return f"{node} is still recovering" if taken and duty in taken.awaited else None

    def _absence(self, node: str, other: str, duty: str) -> str | None:
        """Why `other` cannot stand in for `node`."""
        fleet = self.fleet
        if disrupted := self.disrupted(other, duty):
            return disrupted
        if fleet.in_maintenance(other):
            return f"{other} is in maintenance"
        if fleet.hosts[other].report is None:
            return f"{other} is not connected"
        if fleet.misses(node, other):
            return f"{other} does not answer through the mesh"
        return None if fleet.is_healthy(other, duty) else f"it is not ready on {other}"

    def of_quorum(self, node: str, impact: Impact) -> Iterator[Objection]:
        fleet, quorum = self.fleet, self.fleet.quorum
        if quorum.changing and node in quorum.voters | quorum.learners:  # It may be promoted.
            yield Objection("the quorum is changing, or restarting a member")
        if node not in quorum.voters:
            return
        # A voter that is no longer among the hosts is leaving, perhaps in mid-deployment.
        others = (quorum.voters & quorum.healthy & fleet.hosts.keys()) - {node}
        left = sum(not (self.disrupted(n, QUORUM) or fleet.in_maintenance(n)) for n in others)
        voters = len(quorum.voters)
        if left < majority(voters):
            too_small = voters - 1 < majority(voters)
            tolerated = impact is Impact.RESTART and left == voters - 1
            message = f"only {left} of the quorum's {voters} voters would be left"
            yield Objection(message, blocks=not tolerated, loss=too_small)

    def of_ingress(self, node: str, impact: Impact) -> Iterator[Objection]:
        nodes = self.fleet.ingress_nodes
        if node not in nodes:
            return
        others = [other for other in nodes if other != node]
        if impact is Impact.RESTART:
            others = others if all(self.disrupted(other, INGRESS) for other in others) else []
        elif not others:  # No drain can move an address that clients dial, so none waits for it.
            yield Objection("it is the only ingress node", blocks=False, loss=True)
        if others and self.fleet.is_healthy(node, INGRESS):
            absences = [self._absence(node, other, INGRESS) for other in others]
            if all(absences):
                yield Objection(f"it is the last ingress node that serves, and {absences[0]}")

    def of_service(self, service: Service, node: str, impact: Impact) -> Objection | None:
        others = [other for other in service.replicas if other != node]
        if impact is Impact.RESTART:
            away = [self.disrupted(other, service.name) for other in others]
            message = f"it has the last instance of {service.name}"
            return Objection(f"{message}, and {away[0]}") if away and all(away) else None
        if not others and not self._expects_more(service):
            return self._of_only_instance(service, node, impact)
        if not service.may_be_ready_on(node):
            return None  # The service loses nothing, and the change may be what mends it.
        if impact is Impact.DRAIN and (unready := self._unready_elsewhere(service, others)):
            message = f"{service.name} is not ready on {unready}, so it cannot be handed over"
            return Objection(message)
        if self.stands_in(service, node):
            return None
        return Objection(
            f"it has the last healthy instance of {service.name}, and {self._lack(service, node)}"
        )

    def stands_in(self, service: Service, node: str) -> str | None:
        """Another node on which the service will go on serving."""
        serving = (n for n in service.replicas if n != node and service.keeps_serving_on(n))
        return next((n for n in serving if not self._absence(node, n, service.name)), None)

    def _unready_elsewhere(self, service: Service, others: list[str]) -> str | None:
        """The scheduler retires an instance only once all that are to replace it are ready."""
        if service.spec.every_node or service.spec.external:
            return None
        unready = (n for n in others if not service.is_ready_on(n))
        return next((n for n in unready if not self.disrupted(n, service.name)), None)

    def _expects_more(self, service: Service) -> bool:
        spec = service.spec
        several = spec.replicas > 1 or spec.every_node or spec.external
        return bool(several) and any(self.fleet.places_for(service))

    def _lack(self, service: Service, node: str) -> str:
        """Why no other node serves, with the remedy if that may not pass by itself."""
        name = service.name
        others = [n for n in service.replicas if n != node] or [*self.fleet.places_for(service)]
        if passing := next(filter(None, (self.disrupted(n, name) for n in others)), None):
            return passing
        absence = self._absence(node, others[0], name) or f"it is being replaced on {others[0]}"
        return f"{absence}; if that lasts, mend it, or accept an outage by scaling {name} down"

    def _of_only_instance(self, service: Service, node: str, impact: Impact) -> Objection | None:
        message = f"it has the only instance of {service.name}"
        if impact is not Impact.DRAIN:
            return Objection(message, blocks=False, loss=True)
        if tie := tie_of(service, node):
            return Objection(f"{message}, which {tie}", loss=True)
        fleet, passing = self.fleet, None
        for other in fleet.places_for(service):
            if disrupted := self.disrupted(other, service.name):
                passing = Objection(f"{service.name} is to move, and {disrupted}")
            elif fleet.hosts[other].report and not fleet.in_maintenance(other):
                return None
        return passing or Objection(f"{message}, which has no room on another node", loss=True)


def tie_of(service: Service, node: str) -> str | None:
    """Why the instance on this node cannot be handed over to another."""
    spec, placed = service.spec, [replica.placed for replica in service.replicas[node]]
    if spec.external:
        return "is external"
    if spec.kept_volumes:
        return f"is pinned by its volume {some(list(spec.kept_volumes), 3)}"
    if spec.every_node:
        return "runs on every node that matches"
    if stopping := next((one for one in placed if strategy.stops_first(spec, one)), None):
        return f"writes to {stopping.data}" if stopping.data else "has the strategy Recreate"
    return None
