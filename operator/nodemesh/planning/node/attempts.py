"""Checks an agent's answer to an apply, and records the outcome and backoff in the status."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta

from nodemesh.api.cluster import Retry
from nodemesh.api.node import FailedAttempt, NodeStatus
from nodemesh.errors import one_line
from nodemesh.planning.core.views import View
from nodemesh.protocol.messages import Applied, Position, StepResult


@dataclass(frozen=True)
class Failure:
    error: str
    step: str | None = None
    verified_steps: tuple[str, ...] = ()
    other_errors: dict[str, str] = field(default_factory=dict)  # By step.


def _step_error(step: StepResult, expected: dict[str, int]) -> str | None:
    if step.error is not None:
        return f"{step.name}: {step.error}"
    for fact, value in expected.items():
        if (seen := step.facts.get(fact)) != value:
            return f"{step.name}: the host reports {fact} {seen}, not {value}"
    return None


def judge(
    answer: Applied, sent: Position, view: View, capabilities: dict[str, int]
) -> Failure | None:
    """Check what the agent observed against what it was asked.

    An agent that lacks a capability is still sent its view, so that its other steps go on.
    """
    if answer.position != sent:
        return Failure(
            f"the agent answered for revision {answer.position.revision} "
            f"({answer.position.digest[:8]}), but was sent {sent.revision} ({sent.digest[:8]})"
        )
    needed, errors = view.requirements, {}
    for step in answer.steps:
        if error := _step_error(step, needed[step.name].facts if step.name in needed else {}):
            errors[step.name] = one_line(error)
    for name in needed:
        if capabilities.get(name, 0) < 1:
            errors[name] = f"the agent lacks the capability {name}/1; upgrade nodemesh on the host"
    reported = [step.name for step in answer.steps]
    verified = tuple(name for name in reported if name in needed and name not in errors)
    if answer.error is not None:
        return Failure(answer.error, None, verified, errors)
    if first := next(iter(errors), None):
        return Failure(errors.pop(first), first, verified, errors)
    if unreported := next((name for name in needed if name not in reported), None):
        return Failure(f"the agent reported nothing of {unreported}", unreported, verified)
    return None


def backoff(retry: Retry, attempts: int) -> timedelta:
    doublings = min(attempts - 1, 64)
    seconds = retry.initial.total_seconds() * 2**doublings
    return timedelta(seconds=min(seconds, retry.max.total_seconds()))


def has_failed(status: NodeStatus, revision: int | None) -> bool:
    """Whether the last attempt failed at this revision; None stands for a leave."""
    return status.failed_attempt is not None and status.failed_attempt.revision == revision


def failed(
    status: NodeStatus, revision: int | None, failure: Failure, retry: Retry, now: datetime
) -> NodeStatus:
    attempts = (status.attempts or 0) + 1 if has_failed(status, revision) else 1
    return status.but(
        error=one_line(failure.error) or "the agent gave no reason",
        attempts=attempts,
        next_attempt_time=(now + backoff(retry, attempts)).replace(microsecond=0),
        failed_attempt=FailedAttempt(
            revision=revision,
            step=failure.step,
            verified_steps=failure.verified_steps,
            other_errors=failure.other_errors or None,
        ),
    )


def succeeded(status: NodeStatus, revision: int | None) -> NodeStatus:
    return status.but(
        applied_revision=revision,
        error=None,
        attempts=None,
        next_attempt_time=None,
        failed_attempt=None,
    )
