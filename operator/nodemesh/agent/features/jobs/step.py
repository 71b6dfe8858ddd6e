"""This node's jobs. One that fails is reported, and never fails the step."""

import contextlib
import shutil

from nodemesh.agent.core.subsystem import AgentContext, Handlers, Observation, Subsystem, end
from nodemesh.agent.features.jobs import journal, reports
from nodemesh.agent.features.jobs.runner import JobRunner
from nodemesh.agent.linux.programs import HostError
from nodemesh.protocol import steps
from nodemesh.protocol.jobs import Output
from nodemesh.protocol.mesh import Assignment
from nodemesh.protocol.messages import ReadRunOutput, RunOutput

# The output of this many jobs is kept after they have left the host.
_KEPT_FORMER_JOBS = 50


def _keys(wanted: Assignment) -> set[str]:
    return {key for key, workload in wanted.mesh.private.workloads.items() if workload.job}


class Jobs(Subsystem):
    """The step `instances` makes each job's network, and stops a job before it deletes that."""

    name = steps.JOBS
    needs = (steps.INSTANCES,)

    def __init__(self, context: AgentContext) -> None:
        self._context, self._folder = context, context.folder / journal.FOLDER
        self._runners: dict[str, JobRunner] = {}
        self._draining = False

    def requests(self) -> Handlers:
        return {ReadRunOutput: self._read_output}

    async def observe(self, wanted: Assignment) -> Observation:
        return Observation([])

    async def attend(self, wanted: Assignment) -> None:
        keys = _keys(wanted)
        for key in self._runners.keys() - keys:
            await end(self._runners.pop(key).task)
        for key in keys:
            if key not in self._runners:
                self._runners[key] = JobRunner(key, wanted, self._context, self._post)
                self._runners[key].draining = self._draining
            self._runners[key].follow(wanted)
        self._post()

    def settle(self, wanted: Assignment) -> None:
        """Until now a rollback could have brought a job back, whose runs must not be repeated."""
        keys = _keys(wanted) | self._runners.keys()
        former = [folder for folder in self._folder.glob("*") if folder.name not in keys]
        with contextlib.suppress(OSError):  # The next revision tries again.
            for folder in former:
                (folder / journal.RUNS_FILE).unlink(missing_ok=True)
            former.sort(key=lambda folder: folder.stat().st_mtime)
            for folder in former[:-_KEPT_FORMER_JOBS]:
                shutil.rmtree(folder)

    async def drain(self) -> None:
        self._draining = True
        for runner in self._runners.values():
            with contextlib.suppress(OSError):  # The runner writes it again when it can.
                runner.drain()

    async def remove(self) -> str:
        while self._runners:
            await end(self._runners.popitem()[1].task)
        self._post()
        return "no job starts"

    def forget(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    async def _read_output(self, request: ReadRunOutput) -> RunOutput:
        runner, run = self._runners.get(request.instance), request.query.run
        output = runner.output_of(run) if runner else None
        output = output or journal.read_output(self._folder / request.instance, run)
        if output is None:
            raise HostError(f"the host no longer has the output of the run {run}")
        unseen = max(output.end - request.query.after, 0)
        return RunOutput(request.id, Output(output.text[-unseen:] if unseen else "", output.end))

    def _post(self) -> None:
        states = {key: runner.state for key, runner in self._runners.items()}
        requested = {key: runner.terms.requested for key, runner in self._runners.items()}
        self._context.reporter.post(runs=reports.fitted(states, requested))
