"""Brings the services' records from a backup up to date with what their hosts run.

Such a record may list instances that were replaced or deleted since. A host that was sent one
would start an earlier version on newer data, so no plan is made before this has succeeded.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from ipaddress import IPv4Address
from itertools import islice

from msgspec.structs import replace

from nodemesh.api.base import GROUP
from nodemesh.api.service import NodeService
from nodemesh.errors import some
from nodemesh.planning.core.records import InstanceRecord, ServiceRecord
from nodemesh.planning.services import volumes
from nodemesh.planning.services.record import holds_spec, pruned
from nodemesh.planning.services.scheduling import Hosts, instance_id
from nodemesh.planning.status.conditions import Problem
from nodemesh.protocol import codec
from nodemesh.protocol.report import InstanceState, Report

DISCARD_ANNOTATION = f"{GROUP}/discard-restored"
# A host has at most 256 workloads, and each gets the lowest address that is free.
_SEARCHED_ADDRESSES = 512


def _report(hosts: Hosts, node: str) -> Report:
    return (hosts[node].report if node in hosts else None) or Report()


def _runs(state: InstanceState | None) -> bool:
    return state is not None and not (state.retiring or state.stopped)


def _is_unedited(record: ServiceRecord) -> bool:
    """Whether all that the record would start is the present spec, and was the backup's too."""
    versions = {placed.version for placed in record.instances.values()}
    same = record.restored == codec.digest(record.versions[record.version])
    return same and versions <= {record.version} and not record.running_hook


def _confirmed(record: ServiceRecord, hosts: Hosts) -> ServiceRecord:
    """Without all that a host would have to start."""
    instances, hook = {}, record.hook
    for key, placed in record.instances.items():
        if state := _report(hosts, placed.node).instances.get(key):
            stopping = {} if _runs(state) else {"retiring": True, "dismissed": True}
            instances[key] = replace(placed, waiting=False, **stopping)
    if hook and hook.running and hook.id not in _report(hosts, hook.node).runs:
        hook = None
    return pruned(replace(record, instances=instances, hook=hook, fallback=None, restored=""))


class _Comparison:
    """`records` gets the results, and `obstacles` says why a service has none."""

    def __init__(
        self, records: Mapping[str, ServiceRecord], hosts: Hosts, discarded: Collection[str]
    ) -> None:
        self._restored, self._hosts, self._discarded = records, hosts, discarded
        self.records = dict(records)
        self.obstacles: dict[str, str] = {}
        self._edited: dict[str, set[str]] = {}  # With the nodes on which the backup has them.

    def check(self, name: str, service: NodeService | None) -> None:
        record, hosts = self._restored[name], self._hosts
        nodes = record.occupied_nodes & hosts.keys()
        if service is None or service.invalid or not holds_spec(record, service):
            self._check_without_spec(name, record)
        elif _is_unedited(record):
            self.records[name] = replace(record, restored="")
        else:
            self.records[name], self._edited[name] = _confirmed(record, hosts), nodes
            if silent := sorted(node for node in nodes if not hosts[node].report):
                self._hold(name, f"may have changed, so connect the agent of {some(silent, 3)}")

    def _check_without_spec(self, name: str, record: ServiceRecord) -> None:
        confirmed = _confirmed(record, self._hosts)
        if name in self._discarded:
            self.records[name] = volumes.remains(record)
        elif record.instances and confirmed.instances == record.instances:
            self.records[name] = confirmed
        else:
            self._hold(name, "is not seen to run as in the backup, so apply its NodeService")

    def _hold(self, name: str, cause: str) -> None:
        if name not in self._discarded:
            self.obstacles.setdefault(name, cause)

    def adopt(self, taken: set[IPv4Address]) -> None:
        """Record the running instances whose ID proves that they are of the present spec."""
        known = {key for record in self.records.values() for key in record.instances}
        taken = taken | {p.address for r in self.records.values() for p in r.instances.values()}
        unknown = {
            node: {k for k, s in _report(self._hosts, node).instances.items() if _runs(s)} - known
            for node in set[str]().union(*self._edited.values())
        }
        for name, nodes in self._edited.items():
            record, found = self.records[name], {}
            for placed in self._candidates(record.version, filter(unknown.get, nodes), taken):
                if (key := instance_id(name, placed)) in unknown[placed.node]:
                    found[key] = placed
                    unknown[placed.node].remove(key)
            self.records[name] = replace(record, instances=record.instances | found)
        for name, nodes in self._edited.items():
            if other := sorted(filter(unknown.get, nodes - self.records[name].occupied_nodes)):
                cause = f"may run a third version on {some(other, 3)}, so apply the spec that runs"
                self._hold(name, cause)

    def _candidates(
        self, version: str, nodes: Iterable[str], taken: set[IPv4Address]
    ) -> Iterator[InstanceRecord]:
        for node in nodes:
            member = self._hosts[node].member
            addresses = set(islice(member.workload_cidr.hosts(), _SEARCHED_ADDRESSES)) - taken
            # An external service has its host's address.
            yield from (InstanceRecord(node, version, a) for a in (*addresses, member.address))


def brought_up_to_date(
    records: Mapping[str, ServiceRecord],
    services: Mapping[str, NodeService],
    hosts: Hosts,
    job_addresses: set[IPv4Address],
    discarded: Collection[str],
) -> dict[str, ServiceRecord] | Problem:
    """All of a cluster's records, or what they wait for. Nothing waits for those in `discarded`."""
    comparison = _Comparison(records, hosts, discarded)
    for name, record in records.items():
        if record.restored:
            comparison.check(name, services.get(name))
    if not comparison.obstacles:
        comparison.adopt(job_addresses)
    if not (held := sorted(comparison.obstacles)):
        return comparison.records
    causes = "; ".join(f"the service {name} {comparison.obstacles[name]}" for name in held[:3])
    causes += f"; it also waits for {some(held[3:])}" if held[3:] else ""
    message = (
        f"no host is changed after the restore: {causes}; or, to stop what is left of a service "
        f"and go on, annotate the NodeCluster with {DISCARD_ANNOTATION}=NAME,NAME"
    )
    return Problem("RestoreUnconfirmed", message)
