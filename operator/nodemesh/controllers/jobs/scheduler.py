"""The stage of a cluster's plan that places jobs, and records where."""

from collections.abc import Mapping
from datetime import timedelta
from functools import partial

from nodemesh.api.base import Key
from nodemesh.controllers.runtime.planning import OvertakenError, compute
from nodemesh.controllers.runtime.store import Store
from nodemesh.kube.client import RETRY_REFUSED, RefusedError
from nodemesh.planning.core.records import ServiceRecord
from nodemesh.planning.jobs.program import owner
from nodemesh.planning.jobs.records import JobRecord, JobSchedule
from nodemesh.planning.jobs.scheduling import Inputs, schedule_all, with_volumes
from nodemesh.protocol.jobs import job_service


def volume_records(store: Store, cluster: Key) -> dict[str, ServiceRecord]:
    """A job's kept volumes are recorded as a deleted service's are, and so outlive the job."""
    owners = map(job_service, store.records.jobs.group(cluster))
    return {name: store.records.services[cluster.sibling(name)] for name in owners}


async def schedule(
    store: Store, cluster: Key, jobs: Mapping[str, JobRecord], inputs: Inputs
) -> dict[str, JobSchedule]:
    """A job whose record cannot be written stays as it is, and holds up no other."""
    schedules, records = await compute(schedule_all, jobs, inputs), store.records

    def hold(name: str, error: RefusedError) -> None:
        retry = inputs.now + timedelta(seconds=RETRY_REFUSED)
        schedules[name] = JobSchedule(jobs[name], error.problem("it stays as it is"), recheck=retry)

    def save(name: str, record: JobRecord) -> JobRecord:
        if record != jobs[name]:
            raise OvertakenError
        return schedules[name].record

    for name, planned in list(schedules.items()):
        # A host's last report on a job may also be the first that names its volumes.
        last = planned.record if planned.record.placement else jobs[name]
        if placed := last.placement:
            key = cluster.sibling(owner(name, placed.service))
            change = partial(with_volumes, name, last, inputs)
            try:
                if change(records.services[key]) != records.services[key]:
                    await records.services.update(key, change)
            except RefusedError as error:
                hold(name, error)
    changed = [name for name in jobs if schedules[name].record != jobs[name]]
    changes = {cluster.sibling(name): partial(save, name) for name in changed}
    for key, refusal in (await records.jobs.update_each(changes)).items():
        hold(key.name, refusal)
    return schedules
