"""The records of a zone, given what gossip says, and the answer to a query for them."""

import contextlib
import random
from collections.abc import Mapping
from ipaddress import IPv4Address

import dns.flags
import dns.message
import dns.name
import dns.rcode
import dns.rdatatype
import dns.rrset

from nodemesh.agent.features.discovery import serf
from nodemesh.agent.nameserver.zone import Zone, digest_name
from nodemesh.protocol.names import Names, Naming
from nodemesh.protocol.services import Instance

TTL = 2
_REVERSE = ".in-addr.arpa"


class Records:
    def __init__(self, zone: Zone, digest: str, members: Mapping[str, serf.GossipMember]) -> None:
        self._zone, self._names, self._members = zone, Names(zone.domain), members
        self._soa = f"{zone.domain}. {zone.domain}. 1 60 60 60 {TTL}"
        self._table: dict[str, dict[str, list[str]]] = {}
        self._add(zone.domain, "SOA", self._soa)
        self._add(digest_name(zone.domain), "TXT", digest)
        for node, address in zone.nodes.items():
            self._add_host(self._names.node(node), address)
        for service, instances in zone.services.items():
            self._add(self._names.service(service), "A")
            for key, instance in instances.items():
                self._add_host(self._names.instance(service, key), instance.address)
            for key in self._usable(instances):
                self._add_healthy(service, key, instances[key])
            here = {key: found for key, found in instances.items() if found.node == zone.node}
            for instance in (here[key] for key in self._usable(here)):
                if instance.http_port:
                    local = self._names.backends(service, instance.http_port, local=True)
                    self._add(local, "A", str(instance.address))
        self._aliases: dict[str, str] = {}  # The service that each leads to.
        for service, naming in zone.naming.items():
            self._add_naming(service, naming)

    def _member(self, instance: Instance) -> serf.GossipMember | None:
        return self._members.get(serf.member_name(instance.node, self._zone.nodes[instance.node]))

    def _usable(self, instances: Mapping[str, Instance]) -> list[str]:
        """Healthy instances. One that is draining serves only while no other is known to."""
        serving, draining = [], []
        for key, instance in instances.items():
            member = self._member(instance)
            if member and member.has_healthy(key) and not instance.retiring:
                serving.append(key)
            elif member and (member.has_healthy(key) or member.has_healthy(key, retiring=True)):
                draining.append(key)
        return serving or draining

    def _add(self, name: str, kind: str, *values: str) -> None:
        self._table.setdefault(name, {}).setdefault(kind, []).extend(values)
        while name.endswith(f".{self._zone.domain}"):
            name = name.partition(".")[2]
            self._table.setdefault(name, {})

    def _add_host(self, name: str, address: IPv4Address) -> None:
        self._add(name, "A", str(address))
        if address.reverse_pointer not in self._table:
            self._add(address.reverse_pointer, "PTR", f"{name}.")

    def _add_healthy(self, service: str, key: str, instance: Instance) -> None:
        name, target = self._names.service(service), self._names.instance(service, key)
        self._add(name, "A", str(instance.address))
        for port in instance.ports:
            for owner in (name, f"_{port.name}._{port.protocol}.{name}"):
                self._add(owner, "SRV", f"0 1 {port.port} {target}.")
        if instance.http_port:
            backends = self._names.backends(service, instance.http_port, local=False)
            self._add(backends, "A", str(instance.address))

    def _add_naming(self, service: str, naming: Naming) -> None:
        name = self._names.service(service)
        self._add(name, "A")
        if naming.when_unhealthy and not self._table[name]["A"]:
            for instance in self._zone.services.get(service, {}).values():
                if (member := self._member(instance)) and member.alive and not instance.retiring:
                    self._add(name, "A", str(instance.address))
        for alias in naming.aliases:
            self._aliases[alias] = service
            # An alias with a dot could be spelt like the name of another service's instance.
            if not self._table.get(full := self._names.service(alias)):
                for kind, values in self._table[name].items():
                    self._add(full, kind, *values)

    def _ours(self, name: str) -> bool:
        if f".{name}".endswith(f".{self._zone.domain}"):
            return True
        with contextlib.suppress(ValueError):
            address = IPv4Address(".".join(reversed(name.removesuffix(_REVERSE).split("."))))
            return name.endswith(_REVERSE) and any(address in r for r in self._zone.ranges)
        return False

    def answer(
        self, query: dns.message.Message, client: IPv4Address | None = None
    ) -> dns.message.Message | None:
        """Return None for a name outside the zone.

        Instances also get an alias with no domain after it, since musl adds none to a name with
        a dot. Hosts do not, so that no alias can hide the gateway or a registry from them.
        """
        (question,) = query.question
        name = question.name.to_text(omit_final_dot=True).lower()
        if not self._ours(name):
            if not (name in self._aliases and client and client in self._zone.workload_cidr):
                return None
            name = self._names.service(self._aliases[name])
        response = dns.message.make_response(query, recursion_available=True)
        response.flags |= dns.flags.AA
        kind = dns.rdatatype.to_text(question.rdtype)
        if values := self._table.get(name, {}).get(kind):
            shuffled = random.sample(values, len(values))
            response.answer.append(
                dns.rrset.from_text_list(question.name, TTL, "IN", kind, shuffled)
            )
            return response
        if name not in self._table:
            response.set_rcode(dns.rcode.NXDOMAIN)
        apex = f"{name if name.endswith(_REVERSE) else self._zone.domain}."
        response.authority.append(dns.rrset.from_text(apex, TTL, "IN", "SOA", self._soa))
        return response
