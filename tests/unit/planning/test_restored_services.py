"""What becomes of a service's record from a backup, given its spec and what its hosts run."""

import json

import pytest
from msgspec.structs import replace

from nodemesh.api.service import NodeService
from nodemesh.kube.backup import changes
from nodemesh.planning.core.records import HookRecord, ServiceRecord
from nodemesh.planning.services.record import with_spec
from nodemesh.planning.services.restored import brought_up_to_date
from nodemesh.planning.services.scheduling import HostView
from nodemesh.protocol import codec
from nodemesh.protocol.report import InstanceState, Report
from tests.support.fake_cluster import FakeCluster
from tests.support.team import manifest


class Restored:
    """A service with two replicas, whose backup was taken at v1."""

    def __init__(self):
        self.fake = FakeCluster("ab")
        self.roll_out("v1")
        self.backup = self.fake.records["web"]

    def service(self, command, replicas=2):
        spec = {"cluster": "c", "command": [command], "replicas": replicas}
        return NodeService.model_validate(manifest("NodeService", "web", spec, namespace="n"))

    def roll_out(self, *spec):
        record = self.fake.records.get("web", ServiceRecord())
        self.fake.records["web"] = with_spec(record, self.service(*spec), self.fake.now)
        self.fake.settle()
        return self.fake.records["web"].instances

    def compare(self, *spec, silent="", discarded=(), reports=None):
        fake, text = self.fake, json.dumps({"record": codec.to_document(self.backup)})
        labels = {"nodemesh.io/record": "service"}
        body = changes._marked({"metadata": {"labels": labels}, "data": {"record.json": text}})
        written = json.loads(body["data"]["record.json"])["record"]
        record = codec.from_document(written, ServiceRecord)
        services = {"web": self.service(*spec)} if spec else {}
        record = with_spec(record, services["web"], fake.now) if spec else record
        hosts = {
            n: HostView(m, None if n in silent else Report(instances=reports or fake.states(n)))
            for n, m in fake.members.items()
        }
        result = brought_up_to_date({"web": record}, services, hosts, set(), discarded)
        return result["web"] if isinstance(result, dict) else result


@pytest.fixture
def web():
    return Restored()


def test_an_unedited_service_waits_for_no_host(web):
    assert web.compare("v1", silent="ab") == web.backup


def test_one_that_runs_as_in_the_backup_waits_for_no_manifest(web):
    assert web.compare().instances == web.backup.instances
    assert "apply its NodeService" in web.compare(silent="a").message


def test_an_edit_that_was_rolled_out_is_adopted_and_the_backups_version_forgotten(web):
    running = web.roll_out("v2")
    old = next(iter(web.backup.instances.values()))
    hook = HookRecord("0123456789", old.node, old.address + 9, old.version, {})
    web.backup = replace(web.backup, hook=hook, fallback=old.version)
    record = web.compare("v2")
    assert record.instances.keys() == running.keys()
    assert (list(record.versions), record.hook, record.restored) == ([record.version], None, "")


def test_an_edit_that_no_host_has_yet_leaves_the_instances_to_a_rollout(web):
    assert web.compare("v2").instances == web.backup.instances


def test_an_instance_that_was_being_stopped_is_not_started_again(web):
    reports = dict.fromkeys(web.backup.instances, InstanceState(False, stopped=True))
    record = web.compare("v2", reports=reports)
    assert [placed.assigned for placed in record.instances.values()] == [False, False]


def test_a_service_that_was_scaled_to_zero_stays_stopped(web):
    web.roll_out("v1", 0)
    assert web.compare("v1", 0).instances == {}


@pytest.mark.parametrize(
    ("spec", "silent", "cause", "nodes"),
    [
        ((), "", "apply its NodeService", []),
        (("v2",), "b", "connect the agent of b", ["a"]),
        (("v3",), "", "a third version on a, b", []),
    ],
)
def test_what_cannot_be_confirmed_waits_until_it_is_discarded(web, spec, silent, cause, nodes):
    web.roll_out("v2")
    assert cause in web.compare(*spec, silent=silent).message
    record = web.compare(*spec, silent=silent, discarded=["web"])
    assert [placed.node for placed in record.instances.values()] == nodes
    assert web.backup.version not in record.versions
