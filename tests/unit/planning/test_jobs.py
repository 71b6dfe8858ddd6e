"""Planning jobs, against a model of hosts that follow the views they are sent."""

import random
from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta
from ipaddress import IPv4Address, IPv4Network

import pytest
from msgspec.structs import replace

from nodemesh.api.cluster import NodeClusterSpec
from nodemesh.api.job import NodeJob
from nodemesh.api.service import NodeServiceSpec
from nodemesh.cron import Timetable
from nodemesh.errors import NodemeshError
from nodemesh.planning import features
from nodemesh.planning.core.feature import Sources
from nodemesh.planning.core.records import (
    InstanceRecord,
    Membership,
    NodeRecord,
    ServiceRecord,
    Traits,
)
from nodemesh.planning.disruption.fleet import Fleet
from nodemesh.planning.disruption.progress import undrained
from nodemesh.planning.disruption.record import Disruption, Impact, Stage
from nodemesh.planning.jobs import changes, history
from nodemesh.planning.jobs.program import owner
from nodemesh.planning.jobs.records import JobRecord
from nodemesh.planning.jobs.scheduling import Inputs, held_services, schedule_all, with_volumes
from nodemesh.planning.jobs.status import Observed, describe_job
from nodemesh.planning.services.scheduling import HostView
from nodemesh.protocol.images import ImageState
from nodemesh.protocol.jobs import JobState, Run, scheduled_id
from nodemesh.protocol.report import InstanceState, Report
from tests.support import invariants
from tests.support.team import manifest

HOURLY, DATA = {"schedule": "@hourly"}, [{"name": "data", "mountPath": "/data"}]
DIGEST = "sha256:" + "1" * 64


class Host:
    """A run goes on until the test ends it."""

    def __init__(self):
        self.mesh, self.online, self.jobs, self.volumes = None, True, {}, defaultdict(set)
        self.identity = "first"

    def work(self, now, started):
        workloads = self.mesh.private.workloads if self.mesh else {}
        self.jobs = {k: self.jobs.get(k, JobState()) for k, w in workloads.items() if w.job}
        for key, state in self.jobs.items():
            workload, terms = workloads[key], workloads[key].job
            if workload.stopping:
                self.end(now, "Failed")
            state = self.jobs[key] = replace(self.jobs[key], version=terms.version)
            due = [Run(name, "Running", now) for name in terms.requested]
            if (
                terms.schedule
                and (time := Timetable(terms.schedule, "UTC").latest(now)) > terms.since
            ):
                due.append(Run(scheduled_id(time), "Running", now, scheduled=time))
            due = [run for run in due if all(run.id != made.id for made in state.runs)]
            if not all(run.finished for run in state.runs):
                continue
            if terms.closing:
                self.jobs[key] = replace(state, closed=True)
            elif due and not (terms.paused_until and now < terms.paused_until):
                self.jobs[key] = replace(state, runs=(*state.runs, due[0]))
                self.volumes[workload.service] |= {m.name for m in workload.program.mounts}
                started.append((due[0].id, workload))

    def end(self, now, phase):
        for key, state in self.jobs.items():
            failure = "it broke" if phase == "Failed" else ""
            ended = {
                "phase": phase,
                "finished": now,
                "exit_status": len(failure),
                "message": failure,
            }
            if state.runs and not state.runs[-1].finished:
                runs = (*state.runs[:-1], replace(state.runs[-1], **ended))
                success = state.last_success if failure else now
                self.jobs[key] = replace(state, runs=runs, last_success=success)

    def report(self):
        if not (self.online and self.mesh):
            return Report() if self.online else None
        private = self.mesh.private
        return Report(
            instances={
                key: InstanceState(workload.program.command != ("bad",))
                for key, workload in private.workloads.items()
                if not workload.job
            },
            images={
                key: ImageState(image.digest or DIGEST) for key, image in private.images.items()
            },
            runs=dict(self.jobs),
            volumes={name: tuple(held) for name, held in self.volumes.items()},
        )


class Model:
    def __init__(self, names="ab"):
        self.now, self.hosts = datetime(2026, 1, 1, 0, 30, tzinfo=UTC), {n: Host() for n in names}
        self.members = {
            name: Membership(
                *("c", "m", "i", IPv4Address(f"10.240.0.{n}"), IPv4Network(f"10.208.{n}.0/24")),
                Traits("worker"),
                public_key="A" * 43 + "=",
                addresses=(f"192.0.2.{n}",),
                permissions=("services",),
                step_versions={"instances": 2},
            )
            for n, name in enumerate(names, 1)
        }
        self.leaving, self.taken = {}, {}
        self.record, self.services, self.kept = JobRecord(), {}, ServiceRecord()
        self.job, self.generation, self.started = None, 0, []

    def apply(self, **spec):
        self.generation += 1
        spec = {"cluster": "c", "command": ["work"], **spec}
        body = manifest("NodeJob", "j", spec, uid="u", generation=self.generation)
        self.job = NodeJob.model_validate(body | ({"status": self.job.status} if self.job else {}))
        self.record = changes.with_spec(self.record, self.job, self.now)
        return self.settle()

    def serve(self, present, *instances, **spec):
        """The service `db`. Each version is named for its command, and each instance is a pair."""
        versions = {
            name: NodeServiceSpec(
                cluster="c", command=[name], image=f"db:{name}", **spec
            ).document()
            for name in {present, *(version for _, version in instances)}
        }
        placed = {
            f"{n:010}": InstanceRecord(node, version, self.members[node].workload_cidr[100 + n])
            for n, (node, version) in enumerate(instances)
        }
        keys = {name: name.encode().hex().ljust(10, "0")[:10] for name in versions}
        self.services["db"] = replace(
            self.services.get("db", ServiceRecord("c")),
            version=present,
            versions=versions,
            instances=placed,
            images=keys,
            digests={key: "sha256:" + key.ljust(64, "0") for key in keys.values()},
        )

    def await_instance(self, node):
        """The node's next instance is placed, and waits for its predecessor or a migration."""
        db = self.services["db"]
        placed = InstanceRecord(
            node, db.version, self.members[node].workload_cidr[99], waiting=True
        )
        self.services["db"] = replace(db, instances={"9" * 10: placed})

    def views(self):
        return {
            name: HostView(member, self.hosts[name].report(), disruption=self.taken.get(name))
            for name, member in self.members.items()
        }

    def workload(self, node):
        """As the node would be sent it now."""
        return self.built.of(node).assignment().mesh.private.workloads[self.record.placement.id]

    def held(self):
        return held_services({"j": self.record}, self.services, self.views())

    def step(self):
        self.now += timedelta(seconds=1)
        spec, kept = NodeClusterSpec(), {"job.j": self.kept}
        nodes = {n: NodeRecord(self.hosts[n].identity, False, m) for n, m in self.members.items()}
        nodes |= {n: NodeRecord(self.hosts[n].identity, leave=m) for n, m in self.leaving.items()}
        inputs = Inputs(spec, self.views(), nodes, self.services, kept, {}, self.now)
        planned = schedule_all({"j": self.record}, inputs)["j"]
        last, self.record = (
            planned.record if planned.record.placement else self.record,
            planned.record,
        )
        if last.placement and owner("j", last.placement.service) == "job.j":
            self.kept = with_volumes("j", last, inputs, self.kept)
        jobs = {"jobs": {"j": self.record}, "job_volumes": {"job.j": self.kept}}
        self.built = features.build_views(
            Sources("c", spec, "m", "k", self.members, self.services, **jobs)
        )
        for name in self.members:
            host = self.hosts[name]
            host.mesh = self.built.of(name).assignment().mesh if host.online else host.mesh
            host.work(self.now, self.started)
        assert len(self.running()) <= 1, "two runs overlap"
        if self.record.spec:
            placed = self.record.placement
            report = self.hosts[placed.node].report() if placed else None
            seen = Observed(history.with_report(self.record, report), planned, report, self.now)
            self.job = self.job.but(status=describe_job(self.job, seen))
            invariants.check([self.job.document() | {"kind": "NodeJob"}])

    def settle(self, **later):
        self.now += timedelta(**later)
        for _ in range(8):
            self.step()
        return self.job.status.condition("Ready").reason

    def running(self):
        hosts = self.members | self.leaving
        states = ((n, state) for n in hosts for state in self.hosts[n].jobs.values())
        return [name for name, state in states for run in state.runs if not run.finished]

    def end(self, phase="Succeeded"):
        for host in self.hosts.values():
            host.end(self.now, phase)
        return self.settle()

    def request(self, run="manual-00000001"):
        self.record = changes.with_request(self.record, run)
        return self.settle()


def on(node):
    return {"placement": {"nodes": [node]}}


def test_a_job_runs_once_for_each_change_of_its_spec_and_then_frees_its_place():
    model = Model()
    assert (model.apply(), model.end(), model.record.placement) == ("Running", "Succeeded", None)
    assert (model.apply(suspend=True), model.apply()) == ("Succeeded", "Succeeded")
    assert (model.apply(retries=1), model.end("Failed")) == ("Running", "RunFailed")
    assert (model.apply(), model.end(), len(model.started)) == ("Running", "Succeeded", 3)


def test_an_edit_waits_for_the_run_under_way_and_only_the_last_one_runs():
    model = Model()
    model.apply(**on("a"))
    model.apply(command=["second"], **on("b"))
    assert (model.apply(command=["third"], **on("b")), model.running()) == ("Moving", ["a"])
    assert (model.end(), model.running()) == ("Running", ["b"])
    assert [workload.program.command for _, workload in model.started] == [("work",), ("third",)]


def test_a_new_spec_is_not_also_run_under_the_name_of_an_earlier_one():
    model = Model("a")
    model.apply(image="one")
    model.hosts["a"].online = False
    model.apply(image="two")
    assert model.workload("a").job.requested == ()


def test_a_failing_schedule_is_not_ready_until_a_run_succeeds():
    model = Model()
    assert (model.apply(**HOURLY), model.job.status.phase) == ("Scheduled", "Pending")
    model.settle(hours=1)
    assert model.end("Failed") == "RunFailed"
    assert model.apply(command=["mended"], **HOURLY) == "RunFailed"
    assert (model.settle(hours=1), model.job.status.phase) == ("RunFailed", "Running")
    assert model.end() == "Scheduled"


def test_a_job_stays_with_a_silent_host_until_that_leaves():
    model = Model()
    model.apply(**HOURLY)
    model.hosts["a"].online = False
    assert model.apply(**HOURLY, **on("b")) == "NodeUnreachable"
    assert model.job.status.holds("OnSchedule")
    model.settle(hours=1)
    assert (model.running(), model.job.status.holds("OnSchedule")) == (["a"], False)
    del model.members["a"]
    assert (model.settle(), model.running(), model.record.placement.node) == ("RunFailed", [], "b")
    assert "may have run" in model.job.status.history[0].message


@pytest.mark.parametrize("rejoins", [False, True])
def test_a_job_moves_only_once_its_host_has_confirmed_that_it_left(rejoins):
    model = Model()
    model.apply()
    model.request()
    model.leaving["a"] = model.members.pop("a")
    model.apply(command=["second"])
    assert (model.settle(hours=1), model.running()) == ("Moving", ["a"])
    model.hosts["a"], member = Host(), model.leaving.pop("a")
    model.members |= {"a": member} if rejoins else {}
    assert (model.settle(), model.end()) == ("Running", "Succeeded")
    assert [workload.program.command for _, workload in model.started] == [("work",), ("second",)]


@pytest.mark.parametrize("spec", [{}, HOURLY])
def test_a_reinstalled_host_repeats_no_run(spec):
    model = Model("a")
    model.apply(**spec)
    model.settle(hours=1)
    model.hosts["a"] = Host()
    model.hosts["a"].identity = "second"
    assert (model.settle(), len(model.started)) == ("RunFailed", 1)
    assert "reinstalled" in model.job.status.history[0].message


def test_a_suspended_job_runs_only_when_asked_and_makes_up_for_nothing():
    model = Model()
    assert model.apply(suspend=True, **HOURLY) == "Suspended"
    model.settle(hours=2)
    assert (model.apply(**HOURLY), model.started) == ("Scheduled", [])
    model.settle(hours=1)
    assert (model.apply(suspend=True, **HOURLY), model.end()) == ("Running", "Suspended")
    assert (model.apply(suspend=True), model.request()) == ("Suspended", "Running")
    assert (model.end(), model.apply(), len(model.started)) == ("Succeeded", "Succeeded", 2)


def test_one_request_may_wait_behind_a_run():
    model = Model()
    model.apply()
    model.request()
    model.request()  # The same request, answered again after a restart.
    with pytest.raises(NodemeshError, match="has yet to start"):
        model.request("manual-00000002")
    assert (model.end(), model.end(), len(model.started)) == ("Running", "Succeeded", 2)


def test_a_job_takes_its_services_node_image_and_settings():
    model = Model()
    env = [{"name": "A", "value": "service"}, {"name": "B", "value": "service"}]
    assert model.apply(service="db", env=[{"name": "B", "value": "job"}]) == "ServiceNotFound"
    model.serve("one", env=env)
    assert model.settle() == "ServiceNotRunning"
    model.serve("one", ("b", "one"), env=env, volumes=DATA, user="db")
    assert (model.settle(), model.running()) == ("Running", ["b"])
    ((_, workload),), mesh = model.started, model.hosts["b"].mesh
    program = workload.program
    assert (workload.service, program.user, program.mounts[0].path) == ("db", "db", "/data")
    assert (program.command, program.environment) == (("work",), {"A": "service", "B": "job"})
    assert mesh.private.images[program.image].digest == model.services["db"].digests[program.image]
    listed = model.hosts["a"].mesh.services["db"].instances
    assert [(i.retiring, i.node) for i in listed.values()].count((True, "b")) == 1
    model.end()
    model.serve("two", ("b", "two"))
    assert (model.settle(), len(model.started)) == ("Succeeded", 1)


def test_a_broken_release_holds_up_a_new_spec_but_no_schedule():
    model = Model()
    model.serve("bad", ("a", "good"), ("a", "bad"))
    assert model.apply(service="db") == "WaitingForService"
    model.apply(service="db", **HOURLY)
    model.settle(hours=1)
    ((_, workload),) = model.started
    assert workload.program.image == model.services["db"].images["good"]
    del model.services["db"]
    assert (model.end(), model.record.placement) == ("ServiceNotFound", None)


def test_a_migration_waits_for_the_run_under_way_and_the_next_run_for_the_new_instance():
    model, spec = Model(), {"volumes": DATA, "before_rollout": {"command": ["migrate"]}}
    model.serve("one", ("a", "one"), volumes=DATA)
    model.apply(service="db", **HOURLY)
    model.settle(hours=1)
    model.serve("two", ("a", "one"), **spec)
    model.settle(hours=1)
    assert model.held() == {"db"}
    model.hosts["a"].end(model.now, "Succeeded")
    model.hosts["a"].work(model.now, model.started)
    assert (model.held(), model.running()) == (set(), [])
    model.await_instance("a")
    assert (model.settle(minutes=6), model.settle(minutes=6)) == ("WaitingForService",) * 2
    assert (model.request(), model.running()) == ("WaitingForService", [])
    model.serve("two", ("a", "two"), volumes=DATA)
    assert (model.settle(), model.running()) == ("Scheduled", ["a"])
    assert model.started[1][1].program.image == model.services["db"].images["two"]


@pytest.mark.parametrize("operator", [True, False])
def test_a_pause_ends_although_the_new_instance_is_never_ready(operator):
    model = Model()
    model.serve("one", ("a", "one"))
    model.apply(service="db", **HOURLY)
    model.await_instance("a")
    model.settle(minutes=28)
    model.serve("bad", ("a", "bad"))
    model.hosts["a"].online = operator
    model.settle(minutes=5)
    assert model.running() == []
    model.settle(minutes=5)
    assert model.running() == ["a"]


def test_a_drain_waits_for_the_run_under_way_and_the_next_run_for_the_host():
    model = Model("a")
    model.apply(**HOURLY)
    model.settle(hours=1)
    model.taken["a"] = Disruption("the deployment os", Impact.DRAIN, Stage.DRAINING, model.now)
    model.settle()

    def awaited():
        hosts, jobs = model.views(), {"j": model.record}
        return undrained(Fleet(hosts, jobs=jobs, planned_stages={"a": Stage.DRAINING}), "a")

    assert awaited() == "the job j is running there"
    assert model.end() == "HostTaken"
    assert awaited() != "the job j is running there"
    for _ in range(40):
        assert (model.settle(minutes=2), model.running()) == ("HostTaken", [])
    del model.taken["a"]
    model.settle()
    assert (model.running(), len(model.started)) == (["a"], 2)


def test_a_restore_waits_for_its_service_to_stop_and_runs_on_its_volume():
    model = Model()
    model.serve("one", ("b", "one"), replicas=0, volumes=DATA)
    model.services["db"] = replace(model.services["db"], volumes={"b": ("data",)})
    assert model.apply(service="db") == "WaitingForService"
    model.serve("one", replicas=0, volumes=DATA)
    assert (model.settle(), model.running()) == ("Running", ["b"])
    assert model.started[0][1].existing_volumes == ("data",)
    model.serve("one", replicas=1, volumes=DATA)
    assert (model.settle(), model.held()) == ("Running", {"db"})
    assert (model.end(), model.held()) == ("Succeeded", set())


def test_a_kept_volume_ties_a_job_to_its_node_once_it_has_run():
    model = Model()
    model.apply(volumes=DATA, **HOURLY, **on("a"))
    assert model.apply(volumes=DATA, **HOURLY, **on("b")) == "Scheduled"
    model.settle(hours=1)
    model.end()
    assert model.apply(volumes=DATA, **HOURLY, **on("a")) == "NoNode"
    assert (model.kept.volumes, model.record.placement.node) == ({"b": ("data",)}, "b")
    del model.members["b"]
    assert (model.apply(volumes=DATA), model.record.placement) == ("VolumeUnavailable", None)


def test_no_job_reaches_an_agent_that_cannot_run_it():
    model = Model("a")
    assert model.apply(capabilities=["NET_RAW"]) == "NotAllowedOnHost"
    model.apply(**HOURLY)
    model.members["a"] = replace(model.members["a"], step_versions={})
    assert (model.settle(), model.hosts["a"].mesh.private.workloads) == ("AgentTooOld", {})


def test_a_deleted_job_is_stopped_before_one_of_its_name_runs():
    model = Model()
    model.apply(**on("a"))
    model.hosts["a"].online, model.record = False, changes.deleted(model.record)
    assert (model.apply(**on("b")), model.running()) == ("NodeUnreachable", ["a"])
    model.hosts["a"].online = True
    assert (model.settle(), model.running(), len(model.record.history)) == ("Running", ["b"], 1)
    model.record = changes.deleted(model.record)
    model.settle()
    assert (model.record, model.running()) == (JobRecord(), [])


@pytest.mark.parametrize("seed", range(6))
def test_no_run_is_repeated_or_overlaps_whatever_happens(seed):
    chance, model = random.Random(seed), Model()
    model.apply()
    for number in range(60):
        match chance.randrange(9):
            case 0:
                spec = chance.choice([{}, HOURLY]) | chance.choice([{}, on("a"), on("b")])
                model.generation += 1
                metadata = model.job.metadata.but(generation=model.generation)
                spec = type(model.job.spec)(cluster="c", command=["work"], **spec)
                model.job = model.job.but(spec=spec, metadata=metadata)
                model.record = changes.with_spec(model.record, model.job, model.now)
            case 1:
                host = model.hosts[chance.choice("ab")]
                host.online = not host.online
            case 2:
                model.now += timedelta(minutes=50)
            case 3 if not model.record.requested:
                model.record = changes.with_request(model.record, f"manual-{number:08}")
            case 4:
                model.step()
                model.record = changes.rebuilt(model.job, model.now)
            case 5 | 6:
                model.hosts[chance.choice("ab")].end(
                    model.now, chance.choice(["Succeeded", "Failed"])
                )
        model.step()
    assert max(Counter(run for run, _ in model.started).values()) == 1
    for host in model.hosts.values():
        host.online = True
    for _ in range(5):
        model.end()
    assert model.record.requested == ()
