"""Shortens the jobs' part of a report, so that it fits in a message however many jobs there are."""

from collections.abc import Container, Mapping

from msgspec.structs import replace

from nodemesh.protocol import codec
from nodemesh.protocol.jobs import JobState, Run
from nodemesh.protocol.messages import MAX_AGENT_MESSAGE

MAX_BYTES = MAX_AGENT_MESSAGE // 3


def _shorter(state: JobState, requested: Container[str]) -> JobState:
    """Give up the least useful part: earlier runs' output, then those runs, and then any text."""
    runs = list(state.runs)
    for position, run in enumerate(runs[:-1]):
        if run.output:
            runs[position] = replace(run, output="")
            return replace(state, runs=tuple(runs))
    # The last run that ended says whether the job is failing, so it stays beside one under way.
    last_ended = next((run for run in reversed(runs) if run.finished), None)
    for run in runs[:-1]:
        if run.id not in requested and run is not last_ended:
            runs.remove(run)
            return replace(state, runs=tuple(runs))
    if runs and (output := runs[-1].output):
        runs[-1] = replace(runs[-1], output=output[(len(output) + 1) // 2 :])
        return replace(state, runs=tuple(runs))
    # An obstacle must not vanish, or the job would be taken for ready.
    obstacle = state.obstacle[: len(state.obstacle) // 2 + 1]
    return replace(state, runs=tuple(map(_with_half_the_message, runs)), obstacle=obstacle)


def _with_half_the_message(run: Run) -> Run:
    return replace(run, message=run.message[: len(run.message) // 2])


def fitted(
    states: Mapping[str, JobState], requested: Mapping[str, Container[str]]
) -> dict[str, JobState]:
    """Each job gets an equal share, and what a small one leaves goes to the others."""
    left, result = MAX_BYTES, dict[str, JobState]()
    for key in sorted(states, key=lambda key: len(codec.encode(states[key]))):
        state, share = states[key], left // (len(states) - len(result))
        while (size := len(codec.encode(state))) > share:
            if state == (state := _shorter(state, requested[key])):
                break
        result[key], left = state, left - size
    return result
