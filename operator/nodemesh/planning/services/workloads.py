"""What a host is told of each instance that it runs, and of a `beforeRollout`."""

from collections.abc import Mapping

from msgspec.structs import replace

from nodemesh.api.service import BeforeRollout, NodeServiceSpec, Strategy
from nodemesh.planning.core.records import (
    UNKNOWN_VERSION,
    HookRecord,
    InstanceRecord,
    Membership,
    ServiceRecord,
)
from nodemesh.planning.services import program
from nodemesh.planning.services.capacity import misread_fields, runs_containers
from nodemesh.planning.services.exposed import Secrets
from nodemesh.protocol.jobs import JobTerms
from nodemesh.protocol.programs import Program, Stop
from nodemesh.protocol.services import RESTART_SECONDS, Check, Workload


def _check(spec: NodeServiceSpec) -> Check:
    health = spec.health_check
    return Check(
        interval=health.interval.total_seconds(),
        timeout=health.timeout.total_seconds(),
        failures=health.failure_threshold,
        port=None if health.command else spec.tcp_port(health.port),
        path=health.http_path,
        command=health.command or (),
        start_period=health.start_period.total_seconds() if health.start_period else None,
        restart_after=health.restart_after.total_seconds()
        if health.restart_after
        else RESTART_SECONDS,
        restart_on_status=bool(health.restart_after or health.start_period),
    )


def _for_first_release(workload: Workload, spec: NodeServiceSpec) -> Workload:
    """That agent ignores what it does not know, so it gets no program that it would misread."""
    built = workload.program
    if built is None or misread_fields(spec, built):
        return replace(workload, program=None, stop=Stop())
    return replace(workload, program=Program(built.command, built.environment), stop=Stop())


class Workloads:
    """The present spec's strategy and `stop` apply to the instances of every version."""

    def __init__(
        self,
        name: str,
        record: ServiceRecord,
        specs: Mapping[str, NodeServiceSpec],
        secrets: Secrets,
    ) -> None:
        self._name, self._record, self._specs, self._secrets = name, record, specs, secrets
        self._by_version = {version: self._build(version, spec) for version, spec in specs.items()}

    def _build(self, version: str, spec: NodeServiceSpec) -> Workload:
        present = self._specs[self._record.version]
        built = program.build(spec, self._secrets, self._record.images.get(version))
        # An instance of an unknown version keeps running if it runs, and is never started.
        runnable = built if isinstance(built, Program) and version != UNKNOWN_VERSION else None
        strategy = Strategy.RECREATE if spec.kept_volumes else present.strategy
        return Workload(
            self._name,
            _check(spec),
            runnable,
            strategy.value if strategy else None,
            spec.drain_time.total_seconds(),
            program.stop(present),
        )

    def _existing_volumes(self, node: str, version: str) -> tuple[str, ...]:
        mounted = self._specs[version].kept_volumes
        return tuple(name for name in self._record.volumes.get(node, ()) if name in mounted)

    def of_instance(self, placed: InstanceRecord, member: Membership) -> Workload:
        workload = self._by_version[placed.version]
        if not runs_containers(member):
            return _for_first_release(workload, self._specs[placed.version])
        existing = self._existing_volumes(placed.node, placed.version)
        return replace(workload, stopping=placed.dismissed, existing_volumes=existing)

    def of_hook(self, hook: HookRecord) -> Workload:
        spec, asked = self._specs[hook.version], BeforeRollout.model_validate(hook.spec)
        # As in a Pod, a command of its own also drops the arguments.
        spec = spec.but(command=asked.command or spec.command, args=asked.args)
        return replace(
            self._build(hook.version, spec),
            stopping=hook.cancelled,
            existing_volumes=self._existing_volumes(hook.node, hook.version),
            job=JobTerms(asked.timeout.total_seconds(), requested=(hook.version,)),
        )
