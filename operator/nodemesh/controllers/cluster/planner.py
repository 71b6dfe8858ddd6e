"""Makes a cluster's plan. Each decision is recorded before the plan that uses it exists."""

import uuid
from datetime import UTC, datetime
from functools import partial

from msgspec.structs import replace

from nodemesh.api.base import LEAVE_FINALIZER
from nodemesh.api.cluster import NodeCluster, NodeClusterSpec
from nodemesh.api.node import ROTATE_ANNOTATION, Node
from nodemesh.controllers.runtime.world import World, wanted_cluster
from nodemesh.planning.core import blueprint, references
from nodemesh.planning.core.desired import Desired, Plan, next_position, refusal
from nodemesh.planning.core.membership import Roster, plan_roster, recorded_members
from nodemesh.planning.core.records import (
    WORKLOAD_AUTHORITY,
    ClusterRecord,
    Membership,
    NodeRecord,
    QuorumRecord,
    ServiceRecord,
    Traits,
    Trial,
)
from nodemesh.planning.network import canaries, rotation
from nodemesh.planning.quorum import judge as quorum
from nodemesh.planning.quorum import record as quorum_record
from nodemesh.planning.services.exposed import Secrets, secrets_named
from nodemesh.planning.services.scheduling import Schedule
from nodemesh.planning.services.view import schedule_all, specs_of
from nodemesh.planning.status.conditions import Problem
from nodemesh.protocol.messages import Hello


class OvertakenError(Exception):
    """A record changed while it was being planned from, and so another round is due."""


class Planner:
    """One round for one cluster."""

    def __init__(self, world: World, cluster: NodeCluster) -> None:
        self._world, self._cluster, self._key = world, cluster, cluster.key
        self._previous = world.plans.get(cluster.key)
        self._spec, self._frozen = cluster.spec, False
        self._next_rotation: datetime | None = None

    async def plan(self) -> Plan:
        world, key = self._world, self._key
        record = await world.records.clusters.update(
            key, lambda r: replace(r, mesh_id=r.mesh_id or uuid.uuid4().hex, orphaned=False)
        )
        keyring = await world.keyrings.open(key, record.mesh_id, in_use=record.revision > 0)
        problem = self._accept(record)
        nodes = {
            n: node
            for n, node in world.nodes.group(key).items()
            if LEAVE_FINALIZER in node.metadata.finalizers
        }
        roster = await self._admit(record.mesh_id, nodes)
        members = recorded_members(world.records.nodes.group(key), record.mesh_id)

        asked, staging = self._spec, self._stage(record, members, nodes)
        self._spec, problem = staging.spec, problem or staging.problem

        services = world.records.services.group(key)
        specs = [spec for service in services.values() for spec in specs_of(service).values()]
        secrets = await world.secrets.of(key, set().union(*map(secrets_named, specs)))
        schedules = await self._schedule(services, members, secrets)
        seats, verdict = self._judge_quorum(record, members)
        deployments = world.deployments.group(key)
        sources = blueprint.Sources(
            name=key.name,
            spec=self._spec,
            mesh_id=record.mesh_id,
            gossip_key=keyring.gossip_key,
            members=members | self._lingering(record.mesh_id, seats),
            services={name: schedule.record for name, schedule in schedules.items()},
            secrets=secrets,
            deployments={
                name: found.spec for name, found in deployments.items() if not found.invalid
            },
            quorum=seats,
            trial=asked if staging.trial else None,
            canaries=staging.trial.canaries if staging.trial else (),
        )
        drawing = blueprint.draw(sources)
        desired = await self._decide(record, drawing.blueprint, seats, staging.trial, nodes)
        if problem and problem != (self._previous and self._previous.problem):
            world.events.warning(self._cluster, problem.reason, problem.message)
        node_names = frozenset({*world.nodes.group(key), *members})
        return Plan(
            spec=self._spec,
            suspended=self._frozen,
            desired=desired,
            problem=problem,
            node_problems=roster.problems,
            considered={name: (n.metadata.uid, n.metadata.generation) for name, n in nodes.items()},
            withheld=self._withheld(record.mesh_id, nodes),
            schedules=schedules,
            service_problems=drawing.service_problems,
            broken_references=self._broken_references(sources, node_names),
            node_names=node_names,
            trust_bundle=keyring.authorities[WORKLOAD_AUTHORITY].pem,
            quorum=verdict,
            state=drawing.state,
            canaries=sources.canaries if staging.recheck else None,
            deadlines=(staging.recheck, self._next_rotation),
        )

    def _accept(self, record: ClusterRecord) -> Problem | None:
        cluster = self._cluster
        accepted = NodeClusterSpec.model_validate(record.spec) if record.spec else cluster.spec
        problem = Problem("InvalidSpec", cluster.invalid) if cluster.invalid else None
        problem = problem or refusal(cluster.spec, accepted)
        self._spec = accepted if problem or cluster.spec.suspend else cluster.spec
        # With no spec that was ever good, there is nothing safe to build.
        self._frozen = cluster.spec.suspend or (problem is not None and record.spec is None)
        return problem

    def _stage(
        self, record: ClusterRecord, members: dict[str, Membership], nodes: dict[str, Node]
    ) -> canaries.Staging:
        if self._frozen or record.spec is None or self._spec.rollout is None:
            return canaries.Staging(self._spec)
        proved, hosts = (
            NodeClusterSpec.model_validate(record.spec),
            self._world.hosts(self._key, members),
        )
        statuses = {name: node.status for name, node in nodes.items()}
        return canaries.stage(
            self._spec, proved, record.trial, record.revision, hosts, statuses, datetime.now(UTC)
        )

    def _records(self, nodes: dict[str, Node]) -> dict[str, NodeRecord]:
        records, key = self._world.records.nodes, self._key
        return {name: records[key.sibling(name)] for name in nodes} | records.group(key)

    def _hellos(self, nodes: dict[str, Node]) -> dict[str, Hello]:
        sessions = {name: self._world.session(self._key.sibling(name)) for name in nodes}
        return {name: session.hello for name, session in sessions.items() if session}

    async def _admit(self, mesh_id: str, nodes: dict[str, Node]) -> Roster:
        world, key = self._world, self._key
        seen, hellos = self._records(nodes), self._hellos(nodes)
        roster = plan_roster(key.name, mesh_id, self._spec, nodes, seen, hellos)
        reports = {name: hello.report for name, hello in hellos.items()}
        requests = {
            name: n.metadata.annotations.get(ROTATE_ANNOTATION) for name, n in nodes.items()
        }
        every, now = self._spec.network.key_rotation, datetime.now(UTC)
        rotated, self._next_rotation = rotation.rotate(
            roster.members, reports, requests, every, now
        )
        roster = Roster(rotated, roster.problems)

        def admit(name: str, record: NodeRecord) -> NodeRecord:
            # A leave may have begun since the roster was planned; it wins.
            node = world.nodes.get(key.sibling(name))
            still_wanted = node is not None and wanted_cluster(node) == key.name
            if not still_wanted or record.leave or record.membership != seen[name].membership:
                return record
            return replace(record, membership=roster.members[name])

        if not self._frozen:
            await world.records.nodes.update_all(
                {key.sibling(n): partial(admit, n) for n in roster.differing(seen)}
            )
        return roster

    def _withheld(self, mesh_id: str, nodes: dict[str, Node]) -> frozenset[str]:
        """Without what hosts say, a member differs from its record only by an edit."""
        if not self._frozen:
            return frozenset()
        seen = self._records(nodes)
        roster = plan_roster(self._key.name, mesh_id, self._spec, nodes, seen, {})
        return frozenset(roster.differing(seen))

    async def _schedule(
        self, services: dict[str, ServiceRecord], members: dict[str, Membership], secrets: Secrets
    ) -> dict[str, Schedule]:
        if self._frozen or not services:
            return {name: Schedule(record, 0, 0, None) for name, record in services.items()}
        hosts = self._world.hosts(self._key, members)
        schedules = schedule_all(services, hosts, secrets, datetime.now(UTC), self._spec)

        def store(name: str, record: ServiceRecord) -> ServiceRecord:
            if record != services[name]:
                raise OvertakenError
            return schedules[name].record

        changed = [name for name in services if schedules[name].record != services[name]]
        await self._world.records.services.update_all(
            {self._key.sibling(name): partial(store, name) for name in changed}
        )
        return schedules

    def _lingering(self, mesh_id: str, seats: QuorumRecord) -> dict[str, Membership]:
        """A node that is leaving stays a peer, and nothing more, until it is out of the quorum."""
        world, key = self._world, self._key
        leaves = {name: world.records.nodes[key.sibling(name)].leave for name in seats.seats}
        return {
            name: replace(leave, traits=Traits("leaving"))
            for name, leave in leaves.items()
            if leave and leave.mesh_id == mesh_id and world.awaits_quorum(key.sibling(name))
        }

    def _judge_quorum(
        self, record: ClusterRecord, members: dict[str, Membership]
    ) -> tuple[QuorumRecord, quorum.Verdict | None]:
        spec, seats, mesh_id = self._spec.quorum, record.quorum, record.mesh_id
        if spec is None:
            return seats, None
        hosts = self._world.hosts(self._key, members | self._lingering(mesh_id, seats))
        seats = quorum_record.advance(seats, spec, hosts, mesh_id)
        earlier = self._previous.quorum if self._previous else None
        watch = earlier.watch if earlier else quorum.Watch()
        records = self._world.records.deployments.group(self._key).values()
        busy = {node for deployment in records for node in deployment.in_progress}
        return seats, quorum.judge(spec, seats, hosts, mesh_id, busy, watch, datetime.now(UTC))

    async def _decide(
        self,
        record: ClusterRecord,
        drawn: blueprint.Blueprint,
        seats: QuorumRecord,
        trial: Trial | None,
        nodes: dict[str, Node],
    ) -> Desired:
        held = (hello.newest for hello in self._hellos(nodes).values() if hello.newest)
        position = next_position(record, drawn, held)
        if self._frozen:
            return Desired(replace(position, revision=record.revision, digest=record.digest), drawn)

        def store(current: ClusterRecord) -> ClusterRecord:
            if current.quorum not in (record.quorum, seats):
                raise OvertakenError
            spec = self._spec.document()
            return replace(
                current,
                revision=position.revision,
                digest=position.digest,
                spec=spec,
                quorum=seats,
                trial=trial,
            )

        await self._world.records.clusters.update(self._key, store)
        if position.revision != record.revision:
            message = f"revision {position.revision} has {len(drawn.mesh.members)} peers"
            self._world.events.normal(self._cluster, "NewRevision", message)
        previous = self._previous
        if previous and previous.desired.position == position and not previous.suspended:
            return previous.desired
        return Desired(position, drawn)

    def _broken_references(
        self, sources: blueprint.Sources, nodes: frozenset[str]
    ) -> tuple[str, ...]:
        broken = list(references.in_cluster(self._spec, sources.services))
        broken += references.to_nodes(self._spec, nodes)
        if self._spec.quorum and not sources.quorum.formed:
            traits = {name: member.traits for name, member in sources.members.items()}
            broken += references.in_founders(self._spec.quorum.initial_peers, traits)
        return tuple(f"{field}: {what}" for field, what in broken)
