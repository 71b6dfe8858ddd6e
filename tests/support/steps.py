"""An agent's core on steps that exist only in memory."""

import asyncio
import functools

from nodemesh import mergepatch
from nodemesh.agent.core.host import Host, RolledBackError
from nodemesh.agent.core.last_good import Store
from nodemesh.agent.core.subsystem import Observation, Subsystem
from nodemesh.agent.linux.programs import HostError
from nodemesh.protocol.messages import Apply, Position
from tests.support.simulated import new_public_key

MEMBERS = {
    name: {
        "address": f"10.0.0.{number}",
        "workloadCidr": f"10.1.{number}.0/24",
        "publicKey": new_public_key(),
    }
    for number, name in enumerate(("me", "a", "b", "c"), 1)
}


def view(port=1, peers="", rules=(), **more):
    network = {"cidr": "10.0.0.0/24", "workloadCidr": "10.1.0.0/16", "interface": "m0"}
    everyone = {"sources": {"everyone": True}, "targets": {"everyone": True}}
    opened = {
        f"port-{n}": everyone | {"ports": [{"protocol": "tcp", "first": n, "last": n}]}
        for n in rules
    }
    return {
        "network": network | {"port": port},
        "firewall": {"rules": opened},
        "members": {name: MEMBERS[name] for name in ("me", *peers)},
        "domain": "mesh.internal",
        "gossipKey": "key",
        **more,
    }


class MemoryStep(Subsystem):
    """Its live state is the mesh that it was last given. Tests steer it by the mesh's port."""

    def __init__(self, name, *needs, risky=False, foundation=False, guards=None):
        self.name, self.needs, self.foundation, self.guards = name, needs, foundation, guards
        self.risky, self.live, self.applies = risky, None, 0
        self.fails, self.refuses, self.error = set(), set(), HostError("failed")
        self.answers = asyncio.Event()
        self.answers.set()
        self.revoked_to = None

    @property
    def port(self):
        return self.live and self.live.network.port

    @property
    def access(self):
        """Its peers and the ports of its rules."""
        rules = self.live.firewall.rules.values()
        return self.live.members.keys() - {"me"} | {rule.ports[0].first for rule in rules}

    def could_cut_off(self, held, wanted):
        return self.risky and (held is None or held.mesh.network != wanted.mesh.network)

    async def check(self, wanted):
        if wanted.mesh.network.port in self.refuses:
            raise HostError("refused")

    async def observe(self, wanted):
        await self.answers.wait()
        return Observation([] if self.live == wanted.mesh else ["it differs"])

    async def apply(self, wanted):
        await asyncio.sleep(0)
        if wanted.mesh.network.port in self.fails:
            raise self.error
        self.live, self.applies = wanted.mesh, self.applies + 1

    async def revoke(self, wanted):
        self.revoked_to = wanted.mesh

    async def remove(self):
        if "remove" in self.fails:
            raise self.error
        self.live = None
        return "gone"


class MemoryHost:
    def __init__(self, folder, *steps):
        self.disk, self.run, self.steps = folder / "disk", folder / "run", steps
        self.disk.mkdir(exist_ok=True)
        self.proofs = 0
        self.gateway = lambda: "answers"  # Or "refuses", or "silent".
        self.host = None

    async def start(self, *, rebooted=False):
        if rebooted:
            (self.run / "state.json").unlink(missing_ok=True)
            for step in self.steps:
                step.live = None
        self.host = Host(Store(self.disk, self.run), self.steps, self._probe)
        return await self.host.boot(rebooted=rebooted)

    async def _probe(self, seconds, *, or_refuses=False):
        self.proofs += 1
        return self.gateway() in ("answers", "refuses" if or_refuses else None)

    @property
    def ports(self):
        return [step.port for step in self.steps]

    async def apply(self, revision, document=None, mesh_id="m", base=None):
        """By default, revision N has the port N. Return None after a rollback."""
        document = document or view(revision)
        patch = mergepatch.diff(view(base), document) if base else document
        command = Apply(
            1, Position(mesh_id, revision, "d"), patch, base and Position(mesh_id, base, "d")
        )
        try:
            return await self.host.apply("team", "me", command)
        except RolledBackError:
            return None

    async def errors(self, *arguments):
        return {step.name: step.error for step in (await self.apply(*arguments)).steps}


def in_a_loop(test):
    """Run a coroutine as a test, and fail it if it waits for ever."""

    @functools.wraps(test)
    def run(*arguments, **fixtures):
        asyncio.run(asyncio.wait_for(test(*arguments, **fixtures), 60))

    return run
