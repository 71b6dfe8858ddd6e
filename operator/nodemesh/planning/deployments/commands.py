"""What a deployment may tell a host: the order with its variables, or to cancel it."""

from nodemesh.api.deployment import HostDeploymentSpec
from nodemesh.planning.core.records import Membership
from nodemesh.planning.services import program
from nodemesh.planning.services.exposed import Secrets
from nodemesh.planning.services.scheduling import Hosts
from nodemesh.planning.status.conditions import Problem
from nodemesh.protocol import steps
from nodemesh.protocol.deployments import VARIABLES_AND_CANCEL, Job, Order
from nodemesh.protocol.steps import Permission


def order_for(name: str, spec: HostDeploymentSpec, secrets: Secrets) -> Order | Problem:
    environment = program.variables(spec, secrets)
    if isinstance(environment, Problem):
        return environment
    from_secrets = program.variables(_with_secrets_only(spec), secrets)
    assert not isinstance(from_secrets, Problem)  # They are among those that were just read.
    return Order(
        name,
        spec.revision,
        spec.apply,
        spec.timeout.total_seconds(),
        spec.health_check or (),
        spec.rollback or (),
        environment,
        tuple(sorted(from_secrets)),
    )


def _with_secrets_only(spec: HostDeploymentSpec) -> HostDeploymentSpec:
    return spec.but(
        env=tuple(v for v in spec.env if v.value_from and v.value_from.secret_key_ref),
        env_from=tuple(entry for entry in spec.env_from if entry.secret_ref),
    )


def knows_variables_and_cancel(member: Membership) -> bool:
    return member.has_step(steps.DEPLOYMENTS, VARIABLES_AND_CANCEL)


def why_not_ordered(spec: HostDeploymentSpec, member: Membership) -> str | None:
    """An older agent would run the commands without their variables."""
    if Permission.HOST_DEPLOYMENTS not in member.permissions:
        return "its agent does not run with `--allow host-deployments`"
    if (spec.env or spec.env_from) and not knows_variables_and_cancel(member):
        return "its agent is too old for env and envFrom; upgrade it"
    return None


def running_jobs(name: str, hosts: Hosts) -> dict[str, Job]:
    """Of any revision of this deployment, and also past their deadline."""
    jobs = ((node, host.report.jobs.get(name)) for node, host in hosts.items() if host.report)
    return {node: job for node, job in jobs if job and job.running}
