"""Members for the planner's tests."""

from ipaddress import IPv4Address, IPv4Network

from nodemesh.planning.core.records import Membership, Traits
from tests.support.simulated import new_public_key


def fleet(size):
    return {
        f"n{n}": Membership(
            *("mesh", "id", "mesh0", IPv4Address("10.240.0.1") + n),
            *(IPv4Network((int(IPv4Address("10.208.0.0")) + 256 * n, 24)), Traits("worker")),
            public_key=new_public_key(),
            addresses=("192.0.2.1",),
        )
        for n in range(size)
    }
