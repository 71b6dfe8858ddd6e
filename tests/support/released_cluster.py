"""A cluster with every feature, built by a release's own operator, agents and commands."""

import contextlib
import json
import re
import sys

from nodemesh.lab.host import Uplink
from nodemesh.lab.router import ADDRESS, CLIENT, Router
from nodemesh.pki.authority import Authority
from tests.support import releases
from tests.support.hosts import Machine, in_contact
from tests.support.labs import team_and_rack
from tests.support.programs import SERVER, evaluate
from tests.support.quorum import wait_quorum, write
from tests.support.software import Software
from tests.support.tls import get_securely, issue, start_acme_server
from tests.support.waiting import eventually

# Lab hosts have no resolvconf, so this one stands in.
_WG_QUICK = """
mkdir /run/bin; printf '#!/bin/sh\\ncat > /etc/resolv.conf\\n' > /run/bin/resolvconf
chmod +x /run/bin/resolvconf
PATH=/run/bin:$PATH wg-quick up /run/mesh.conf >/dev/null 2>&1
"""


class ReleasedCluster:
    """The members are a, b, c and app-1. The last two are behind NATs, so a relays for them."""

    def __init__(self, release, lab, team, rack):
        self.release, self.lab, self.team, self.rack = release, lab, team, rack
        lan, elsewhere = (Uplink(rack.nat(name).number) for name in ("nat-1", "nat-2"))
        uplinks = {"a": None, "b": None, "c": lan, "app-1": elsewhere}
        self.members = [rack.bare(name, uplink) for name, uplink in uplinks.items()]
        self.printer, self.laptop = rack.bare("printer", lan), rack.bare("laptop", elsewhere)
        self.outsider = rack.bare("outsider")
        Router(lab.site).create()
        self.router = Machine(lab.site, "router")
        self._own_authority = Authority.create("theirs")

    def command(self, *arguments):
        """Run the release's own `nodemesh`."""
        where = ("--kubeconfig", self.team.kube.kubeconfig, "-n", self.team.namespace)
        return self.release.run("-m", "nodemesh", *arguments, *where)

    def start(self, machine, token):
        machine.give_token(token.strip())
        machine.start_agent()

    def build(self, scratch):
        team, (a, b, _, app) = self.team, self.members
        b.spawn("env", "GREETING=db", sys.executable, "-c", SERVER, 8000)
        for machine in self.members[:3]:
            self.start(machine, self.command("token", "create", "--node", machine.name))
        (key := scratch / "laptop.key").write_text(self.laptop.sh("wg genkey"))
        team.kubectl("apply", "--filename=-", stdin=self._manifests(key.read_text()))
        self.start(app, self.command("token", "create", "--cluster=mesh", "--rule=app-servers"))

        wait_quorum(team, "abc")
        self.wait_until_healthy()
        for machine in self.members:
            machine.mesh_address = team.node(machine.name)["address"]
        file = self.command("peer-config", "laptop", "--private-key-file", key)
        self.laptop.run("tee", "/run/mesh.conf", stdin=file)
        self.laptop.sh(_WG_QUICK)
        a.sh(f"ip route add {CLIENT} via {ADDRESS}")
        b.serve(7000, 7002)
        in_contact(*self.members)
        write(a, "greeting", "hello")
        eventually(self.works)

    def _manifests(self, laptop_key):
        acme, self._acme_root = start_acme_server(
            self.outsider, "shop.example.test", self.members[0].address
        )
        pair = issue(self._own_authority, "own.test")
        values = {
            "LAN": f"192.168.{self.printer.uplink.nat}.0/24",
            "LAPTOP_KEY": self.laptop.run("wg", "pubkey", stdin=laptop_key).stdout.strip(),
            "SERVER": SERVER,
            "CERTIFICATE": pair["tls.crt"],
            "KEY": pair["tls.key"],
            "ACME_SERVER": acme["server"],
            "ACME_TRUST": acme["caBundle"],
        }
        text = (releases.FOLDER / self.release.commit / "cluster.yaml").read_text()
        names = rf"\$({'|'.join(values)})\b"
        return re.sub(names, lambda found: json.dumps(values[found[1]]), text)

    def wait_until_healthy(self):
        self.team.wait_active(len(self.members))
        for service in self.team.list("nodeservices"):
            self.team.wait_service(service["metadata"]["name"])
        self.team.wait("hostdeployments", "release", phase="Complete")
        self.team.settle()

    def instances(self, service):
        return self.team.get("nodeservices", service)["status"]["instances"]

    def works(self):
        """Use each feature once, as its users would."""
        a, b, _, app = self.members
        near, far = self.instances("web")
        assert app.dials(b.mesh_address, 7000)
        assert not app.dials(b.mesh_address, 7002)
        assert b.pings(self.printer.address)
        assert self.laptop.dials("b.nodes.mesh.internal", 7000)
        assert app.lookup("web.svc.mesh.internal") == sorted([near["address"], far["address"]])
        assert (
            self.router.fetch(f"http://{far['address']}:8080", "--interface", CLIENT) == "c hello"
        )
        assert evaluate(a, near, "call('https://api.svc.mesh.internal:15443')") == "b api"
        for host, authority, answer in (
            ("api.test", self.team.cluster()["trustBundle"], "b api"),
            ("own.test", self._own_authority.pem, " db"),
            ("shop.example.test", self._acme_root, "app-1 shop"),
        ):
            assert get_securely(self.outsider, a, host, authority) == answer
        return True


@contextlib.contextmanager
def empty(commit, scratch):
    """The release, its lab, a namespace, and a rack whose hosts run the release's agent."""
    with (
        releases.unpacked(commit) as release,
        release.lab() as lab,
        team_and_rack(lab, scratch) as (team, rack),
    ):
        rack.software = Software(release.python, new_etcd=False)
        yield release, lab, team, rack


@contextlib.contextmanager
def built(commit, scratch):
    with empty(commit, scratch) as parts:
        cluster = ReleasedCluster(*parts)
        cluster.build(scratch)
        yield cluster
