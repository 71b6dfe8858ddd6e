"""A node's state machine, against a model of its agent and on virtual time."""

from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodemesh.api.cluster import NodeClusterSpec
from nodemesh.planning.core.views import Views
from nodemesh.planning.node.attempts import Failure
from nodemesh.planning.node.progress import Progress, Target, Verb
from nodemesh.protocol.messages import Applied, Hello, Inspected, Left, Rollback, StepResult

START = datetime(2030, 1, 1, tzinfo=UTC)
STEPS = ("firewall", "discovery", "bgp", "ingress")
SPEC = NodeClusterSpec()


def view_of(content):
    views = Views()
    views.add("domain", content)
    for step in STEPS:
        views.require(step, step)
    return views.of("a")


class Simulation:
    """Plays the reconciler and the agent. Time moves only from one deadline to the next."""

    def __init__(self):
        self.now, self.progress, self.sent = START, Progress(), []
        self.revision, self.content, self.flags = 1, "one", {}
        self.holds, self.run_id, self.failing, self.missing = None, "first", set(), []
        self.answers, self.online = True, False
        self.connect()
        self.sent.clear()

    @property
    def status(self):
        return self.progress.status

    @property
    def target(self):
        if self.flags.get("leaving"):
            return Target(SPEC, **self.flags)
        return Target(SPEC, "mesh", self.revision, view_of(self.content), **self.flags)

    def connect(self, rollback=None):
        self.disconnect()
        capabilities = dict.fromkeys(STEPS, 1)
        hello = Hello(1, "a", "1", self.run_id, capabilities, "", "", self.holds, rollback=rollback)
        self.progress.connected(hello)
        self.online = True
        self.wait(0)

    def disconnect(self):
        self.progress.answered(None, self.now)
        self.progress.disconnected()
        self.online = False

    def restart_operator(self):
        status, self.progress = self.status, Progress()
        self.progress.resume(status)
        self.connect()

    def new_revision(self, content=None):
        self.revision, self.content = self.revision + 1, content or self.content
        self.wait(0)

    def wait(self, seconds):
        end = self.now + timedelta(seconds=seconds)
        for _ in range(1000):
            if command := self.progress.advance(self.target, self.missing, self.now):
                self.sent.append((command.verb, (self.now - START).total_seconds()))
                self.progress.sent(self.now)
            if self.progress.command and self.answers:
                self.progress.answered(self._answer(self.progress.command), self.now)
            elif (deadline := self.progress.next_deadline(self.now)) and deadline <= end:
                self.now = deadline
            else:
                self.now = end
                return
        pytest.fail("the machine never comes to rest")

    def _answer(self, command):
        if command.verb is Verb.INSPECT:
            return Inspected(1)
        if command.verb is Verb.LEAVE:
            return Failure("the device is busy") if self.failing else Left(1)
        assert command.base is None or command.base[0] == self.holds, "a delta has the wrong base"
        self.holds = None if self.failing else command.target.position
        steps = tuple(
            StepResult(name, "broken" if name in self.failing else None) for name in STEPS
        )
        return Applied(1, command.target.position, steps)

    def times(self, verb=Verb.APPLY):
        return [time for sent, time in self.sent if sent is verb]


@pytest.fixture
def node():
    return Simulation()


def test_a_revision_that_leaves_the_view_alone_is_reached_with_no_command(node):
    node.new_revision()
    node.restart_operator()
    node.new_revision()
    assert (node.status.applied_revision, node.sent) == (3, [])
    node.new_revision("two")
    assert (node.status.applied_revision, node.times()) == (4, [0])


def test_an_offline_node_reaches_no_revision_until_it_returns(node):
    node.disconnect()
    node.new_revision()
    assert node.status.applied_revision == 1
    node.connect()
    assert (node.status.applied_revision, node.sent) == (2, [])


def test_a_view_whose_answer_was_lost_is_applied_again_to_be_judged(node):
    node.answers = False
    node.new_revision("two")
    node.holds, node.answers = node.target.position, True
    node.connect()
    assert (node.status.applied_revision, len(node.sent)) == (2, 2)


def test_retries_double_up_to_half_an_hour(node):
    node.failing = {"bgp"}
    node.new_revision("two")
    node.wait(2 * 3600)
    assert [time / 60 for time in node.times()] == [0, 1, 3, 7, 15, 31, 61, 91]


def test_only_a_new_view_ends_the_wait_after_a_failure(node):
    node.failing = {"bgp"}
    node.new_revision("two")
    node.wait(10)
    node.restart_operator()
    node.new_revision()
    assert (node.times(), node.status.failed_attempt.revision, node.status.attempts) == ([0], 3, 1)
    node.new_revision("three")
    assert node.times() == [0, 10]


@pytest.mark.parametrize("during_the_apply", [False, True])
@pytest.mark.parametrize("ask", [Progress.retry_now, Progress.request_apply])
def test_a_request_ends_one_wait(node, ask, during_the_apply):
    node.failing, node.answers = {"ingress"}, not during_the_apply
    node.new_revision("two")
    node.wait(5)
    ask(node.progress, node.now)
    node.answers = True
    node.wait(60)
    assert node.times() == [0, 5]


def test_each_failed_step_keeps_its_own_error_and_the_rest_are_verified(node):
    node.failing = {"bgp", "ingress"}
    node.new_revision("two")
    attempt = node.status.failed_attempt
    assert (node.status.error, attempt.step) == ("bgp: broken", "bgp")
    assert attempt.other_errors == {"ingress": "ingress: broken"}
    assert attempt.verified_steps == ("firewall", "discovery")


def test_a_rollback_counts_only_against_the_view_that_was_rolled_back(node):
    node.disconnect()
    node.new_revision("two")
    tried = node.target.position
    node.new_revision()
    node.connect(Rollback(tried, "it cut the host off"))
    assert (node.status.error, node.sent) == ("it cut the host off", [])
    node.disconnect()
    node.new_revision("three")
    node.connect(Rollback(tried, "it cut the host off"))
    assert (node.status.error, node.status.applied_revision) == (None, 4)


def test_a_missing_peer_fails_the_node_after_20_seconds_and_its_return_mends_that(node):
    node.missing = ["b"]
    node.new_revision("two")
    node.wait(19)
    assert (node.status.error, node.status.applied_revision) == (None, 1)
    node.wait(1)
    assert "cannot see b" in node.status.error
    node.missing = []
    node.wait(0)
    assert (node.status.error, node.status.applied_revision, node.times()) == (None, 2, [0])


def test_a_slow_apply_is_shown_after_15_seconds(node):
    node.answers = False
    node.new_revision("two")
    assert node.progress.next_deadline(node.now) == START + timedelta(seconds=15)
    node.wait(14)
    assert node.progress.is_quiet(node.now)
    node.wait(1)
    assert not node.progress.is_quiet(node.now)
    assert node.progress.lacks(node.target)


def test_a_suspended_node_is_inspected_and_never_changed(node):
    node.flags = {"suspended": True}
    node.progress.drifted(("firewall: a rule is missing",))
    node.progress.request_apply(node.now)
    node.progress.request_inspection()
    node.wait(3600)
    assert node.sent == [(Verb.INSPECT, 0)]


def test_a_suspension_that_hides_the_view_moves_no_lagging_node_forward(node):
    node.disconnect()
    node.new_revision("two")
    node.flags = {"suspended": True, "view_is_exact": False}
    node.connect()
    assert node.status.applied_revision == 1
    assert node.progress.lacks(node.target)


def test_a_failed_leave_is_retried_with_backoff(node):
    node.flags, node.failing = {"leaving": True}, {"leave"}
    node.wait(200)
    assert node.times(Verb.LEAVE) == [0, 60, 180]


@given(st.lists(st.sampled_from("vvrrfmcdoawsqi"), max_size=40))
def test_after_any_history_it_converges_and_never_claimed_a_view_that_the_host_lacked(history):
    node, digests = Simulation(), {}
    happenings = {
        "v": lambda: node.new_revision(f"view {node.revision % 3}"),
        "r": node.new_revision,
        "f": lambda: node.failing.symmetric_difference_update({"bgp"}),
        "m": lambda: setattr(node, "missing", [] if node.missing else ["b"]),
        "s": lambda: setattr(node, "answers", not node.answers),
        "c": node.connect,
        "d": node.disconnect,
        "o": node.restart_operator,
        "a": lambda: (setattr(node, "run_id", node.run_id + "+"), node.connect()),
        "w": lambda: node.wait(45),
        "q": lambda: node.progress.request_apply(node.now),
        "i": node.progress.request_inspection,
    }
    for letter in history:
        digests[node.revision], before = node.target.position.digest, node.status.applied_revision
        happenings[letter]()
        node.wait(0)
        digests[node.revision] = node.target.position.digest
        if node.status.applied_revision != before:
            assert node.holds.digest == digests[node.status.applied_revision]
    node.failing, node.missing, node.answers = set(), [], True
    node.connect()
    node.wait(1800)
    assert (node.status.applied_revision, node.status.error) == (node.revision, None)
    assert node.holds.digest == node.target.position.digest
    sent = len(node.sent)
    node.wait(86400)
    assert len(node.sent) == sent
