"""Looks a name up as an instance would. It is a process of its own, to spare the agent dnspython.

Its arguments are a resolv.conf and the name. It prints a ProbeResult.
"""

import sys

import dns.exception
import dns.name
import dns.resolver

from nodemesh.errors import one_line
from nodemesh.protocol import codec
from nodemesh.protocol.diagnosis import MAX_RESOLVED, ProbeResult

_SECONDS = 3


def _look_up(configuration: str, name: str) -> ProbeResult:
    try:
        resolver = dns.resolver.Resolver(configuration)
        # musl adds no search domain to such a name, and the program may be built on musl.
        search = name.count(".") < (resolver.ndots or 1)
        answer = resolver.resolve(name, "A", search=search, lifetime=_SECONDS)
    except dns.resolver.NXDOMAIN:
        return ProbeResult(unresolved="there is no such name")
    except dns.resolver.NoAnswer:
        return ProbeResult(unresolved="it has no IPv4 address")
    except (dns.resolver.NoNameservers, dns.resolver.LifetimeTimeout):
        return ProbeResult(unresolved="no name server gives an answer")
    except dns.exception.DNSException as error:
        return ProbeResult(unresolved=one_line(str(error)))
    return ProbeResult(tuple(sorted(record.address for record in answer))[:MAX_RESOLVED])


if __name__ == "__main__":
    sys.stdout.buffer.write(codec.encode(_look_up(*sys.argv[1:])))
