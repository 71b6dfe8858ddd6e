"""The disruption budget and the scheduler together, on model hosts that reboot."""

import dataclasses
from collections import defaultdict

from msgspec.structs import replace

from nodemesh.planning.disruption import maintenance
from nodemesh.planning.disruption.budget import Budget, Limit
from nodemesh.planning.disruption.fleet import Fleet, QuorumHealth
from nodemesh.planning.disruption.record import DisruptionRecord, Impact
from nodemesh.protocol import codec
from nodemesh.protocol.quorum import MemberState, RaftView
from tests.support.model_cluster import ModelCluster
from tests.support.model_host import ModelHost


class SlowHost(ModelHost):
    """An instance takes three ticks to get healthy, and none does while the host is `broken`."""

    def __init__(self, registry):
        super().__init__(registry)
        self.ages, self.broken = {}, False

    def tick(self):
        super().tick()
        self.ages = {key: self.ages.get(key, 0) + 1 for key in self.running}

    def _state(self, key, workload):
        state = super()._state(key, workload)
        warm = self.ages.get(key, 0) >= 3 and not self.broken
        return state if warm else replace(state, ready=False, message="it is starting")


class Work:
    """Something that is to be done on some hosts."""

    def __init__(self, owner, nodes, impact=Impact.REBOOT, at_once=1, rounds=4):
        self.owner, self.impact, self.rounds = owner, impact, rounds
        self.limit = Limit(owner, set(nodes), at_once)
        self.pending, self.in_progress, self.waiting = list(nodes), {}, None

    @property
    def done(self):
        return not (self.pending or self.in_progress)


class ModelUpkeep(ModelCluster):
    """Each round's budget is made afresh from the stored record, as after an operator's restart."""

    def __init__(self, names="abc", voters=""):
        super().__init__(names)
        self.hosts = {name: SlowHost(self.registry) for name in names}
        self.voters, self.works, self.planned_stages = set(voters), [], {}
        self.at_reboot = defaultdict(list)  # The states of each host's instances as it went down.

    def step(self, seconds=5):
        self.planned_stages = self.disruptions.stages
        super().step(seconds)

    def _host_views(self):
        return {name: with_quorum(host) for name, host in super()._host_views().items()}

    def budget(self):
        quorum = QuorumHealth(self.voters, set(), self.voters - self.offline.keys())
        fleet = Fleet(
            *(self._host_views(), self._live(), {}, quorum),
            schedules=self.schedules,
            planned_stages=self.planned_stages,
        )
        stored = codec.decode(codec.encode(self.disruptions), DisruptionRecord)
        return Budget(fleet, stored, self.now)

    def can_switch_off(self, node):
        budget = self.budget()
        finding = maintenance.findings(budget.fleet, budget.taken)[node]
        return f"{finding.reason}: {finding.message}"

    def begin(self, *arguments, **options):
        self.works.append(work := Work(*arguments, **options))
        return work

    def ask_budget(self):
        for work in self.works:
            budget = self.budget()
            budget.keep(work.owner, work.in_progress, work.impact)
            turn = budget.start(work.owner, work.pending, work.impact, [work.limit])
            self.disruptions, work.waiting = budget.record, turn.waiting
            for node in turn.started:
                work.pending.remove(node)
                work.in_progress[node] = work.rounds
                if work.impact is not Impact.RESTART:
                    self._power_off(node)

    def _power_off(self, node):
        host = self.hosts[node]
        self.at_reboot[node] += host.report()["instances"].values()
        self.offline[node], host.running, host.ages = self.now, {}, {}

    def do_work(self):
        for work in self.works:
            for node in list(work.in_progress):
                work.in_progress[node] -= 1
                if not work.in_progress[node]:
                    del work.in_progress[node]
                    self.offline.pop(node, None)

    def run(self, rounds=1):
        for _ in range(rounds):
            self.ask_budget()
            self.do_work()
            self.step(2)

    def run_until(self, condition):
        for _ in range(300):
            if condition():
                return
            self.run()
        raise AssertionError([work.waiting for work in self.works])

    def healthy(self, name="web"):
        """The nodes on which the service answers."""
        return "".join(
            node
            for node, host in self.hosts.items()
            if any(
                state.ready and host.workloads[key].service == name
                for key, state in host.report()["instances"].items()
            )
        )


def with_quorum(host):
    """Its etcd sees a leader whenever the host is up."""
    member = MemberState(None, RaftView(1, "a", ()))
    return dataclasses.replace(host, report=host.report and replace(host.report, quorum=member))
