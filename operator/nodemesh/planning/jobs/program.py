"""What a job runs: its own spec, or its service's with the job's additions."""

from collections.abc import Mapping
from dataclasses import dataclass

from nodemesh.api.job import NodeJobSpec
from nodemesh.api.program import ProgramSpec
from nodemesh.api.service import NodeServiceSpec
from nodemesh.planning.core.records import ServiceRecord
from nodemesh.planning.jobs.records import JobRecord
from nodemesh.planning.services import exposed, images, program
from nodemesh.planning.services.exposed import Secrets
from nodemesh.planning.status.conditions import Problem
from nodemesh.protocol import codec
from nodemesh.protocol.images import Image, image_key
from nodemesh.protocol.jobs import job_service
from nodemesh.protocol.programs import Program


@dataclass(frozen=True)
class Resolved:
    spec: ProgramSpec
    program: Program | None
    problem: Problem | None  # Why it has no program, or no login for its image.
    image_key: str | None
    image: Image | None
    version: str  # It changes with all that a host must take up before it judges the job.


def owner(name: str, service: str | None) -> str:
    """The service whose firewall rules, volumes and identity the job has."""
    return service or job_service(name)


def with_service(job: NodeJobSpec, service: NodeServiceSpec) -> ProgramSpec:
    """A volume of the job replaces the service's with the same name or path."""
    names, paths = {v.name for v in job.volumes}, {v.mount_path.rstrip("/") for v in job.volumes}
    shared = (
        volume
        for volume in service.volumes
        if volume.name not in names and volume.mount_path.rstrip("/") not in paths
    )
    return job.but(
        image=service.image,
        image_pull_secret=service.image_pull_secret,
        user=service.user,
        command=job.command or service.command,
        working_dir=job.working_dir or service.working_dir,
        env=(*service.env, *job.env),
        env_from=(*service.env_from, *job.env_from),
        capabilities=(*service.capabilities, *job.capabilities),
        volumes=(*shared, *job.volumes),
    )


def resolve(
    name: str,
    record: JobRecord,
    version: str | None,
    services: Mapping[str, ServiceRecord],
    secrets: Secrets,
) -> Resolved:
    """`version` is that of the job's service. The present one stands in for one that is gone."""
    job = record.parsed_spec
    assert job
    spec: ProgramSpec = job
    key, digest = job.image and image_key(job_service(name), job.image), record.image_digest
    if job.service:
        service = services[job.service]
        version = version if version in service.versions else service.version
        spec = with_service(job, NodeServiceSpec.model_validate(service.versions[version]))
        key, digest = service.images.get(version), images.digest_of(service, version)
    built = program.build(spec, secrets, key)
    if built is None or (spec.image and not key):
        message = f"the service {job.service} has no program that the job could run"
        built = Problem("ServiceNotRunning", message, lasting=False)
    image, problem = program.image(spec, secrets, digest) if key else (None, None)
    if isinstance(built, Problem):
        built, problem = None, built
    problem = exposed.refusal(program.sources(spec), secrets) or problem
    terms = codec.digest([record.digest, job.suspend, version, digest], 10)
    return Resolved(spec, built, problem, key, image, terms)
