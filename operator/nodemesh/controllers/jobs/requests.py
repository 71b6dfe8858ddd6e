"""The requests that concern a job: to start a run, and to read a run's output."""

from functools import partial

from nodemesh.api.base import Key
from nodemesh.api.job import NodeJob
from nodemesh.controllers.runtime.agents import Agents
from nodemesh.controllers.runtime.store import Store
from nodemesh.errors import NodemeshError
from nodemesh.kube.client import RefusedError
from nodemesh.planning.jobs.changes import holds_spec, with_request
from nodemesh.protocol import codec
from nodemesh.protocol.jobs import Output, OutputQuery, RunRequest
from nodemesh.protocol.messages import ReadRunOutput, RunOutput


def _job(store: Store, key: Key) -> NodeJob:
    job = store.jobs.get(key)
    if job is None or job.deleting:
        raise NodemeshError(f"there is no NodeJob {key}; see `nodemesh job list`")
    return job


async def run(store: Store, key: Key, arguments: str) -> None:
    request, job = codec.decode(arguments, RunRequest), _job(store, key)
    if job.invalid:
        raise NodemeshError(f"the spec of {key} is invalid: {job.invalid}")
    cluster = store.clusters.get(key.sibling(job.spec.cluster))
    if cluster and cluster.spec.suspend:
        raise NodemeshError(f"the cluster {job.spec.cluster} is suspended; resume it first")
    if not holds_spec(store.records.jobs[key], job):
        raise NodemeshError(f"the spec of {key} is not in force yet; see `nodemesh job list`")
    try:
        await store.records.jobs.update(key, partial(with_request, run=request.run))
    except RefusedError as error:
        raise NodemeshError(f"the run cannot be recorded: {error}") from None
    store.events.normal(job, "RunRequested", f"the run {request.run} was asked for")


async def output(store: Store, agents: Agents, key: Key, arguments: str) -> Output:
    query, job = codec.decode(arguments, OutputQuery), _job(store, key)
    listed = next((run for run in job.status.history or () if run.id == query.run), None)
    if listed is None:
        raise NodemeshError(f"{key} has no run {query.run}; see `nodemesh job list {key.name}`")
    command = partial(ReadRunOutput, instance=listed.instance, query=query)
    answer = await agents.ask(key.sibling(listed.node), command, RunOutput)
    return answer.output
