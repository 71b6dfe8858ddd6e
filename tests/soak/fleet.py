"""Three hosts with a quorum, containers, volumes, jobs and ingress, and a fourth that uses them."""

import re
from pathlib import Path

from nodemesh.lab.containers.engines import REGISTRY
from tests.soak.hosts import OPEN_PORT, TOGGLED_PORT, WITNESS, LaterRelease, SoakHost
from tests.soak.schedule import HOSTS
from tests.support import databases, quorum
from tests.support.keys import QUICK
from tests.support.programs import EVERYONE, on
from tests.support.software import Software
from tests.support.team import CLUSTER
from tests.support.upkeep import ANSWER, SITE, WEB, Client
from tests.support.waiting import eventually

CLIENT, INGRESS = "z", "ab"
SERVICES = ("db", "journal", "web")
WEB_PORT, CLOSED_WEB_PORT, SQL_PORT = 8080, 8081, 5432
_BUSYBOX = f"{REGISTRY}/busybox"
# An instance that starts on a full disk, or is hung as it starts, may never become healthy.
# Only `startPeriod` has it restarted then.
_CHECKS = {
    "db": {"interval": "3s", "startPeriod": "60s"},
    "web": {"interval": "2s", "startPeriod": "15s", "restartAfter": "15s"},
}
_POSTGRES = """
export PGDATA=/data/db
if [ ! -e $PGDATA ]; then
    "$0/initdb" -U postgres -A trust --no-locale
    echo 'host all all all trust' >> $PGDATA/pg_hba.conf
fi
exec "$0/postgres" -h '*' -k /tmp -c max_wal_size=48MB -c min_wal_size=32MB
"""
# Each start writes under a name of its own. It ignores SIGTERM, so an early successor meets it.
JOURNAL = """
trap '' TERM; read -r writer < /proc/sys/kernel/random/uuid
while :; do read -r now _ < /proc/uptime; echo "<$writer $now>" >> "$0/journal"; sleep 0.3; done
"""


def firewall(*ports):
    """The client may reach these ports of the hosts, and one port of each service."""

    def rule(name, to, ports):
        listed = [{"port": port} for port in ports]
        return {"name": name, "from": {"nodes": [CLIENT]}, "to": to, "ports": listed}

    services = rule("services", {"services": ["db", "web"]}, [SQL_PORT, WEB_PORT])
    return {"rules": [rule("hosts", EVERYONE, ports), services]}


class Fleet:
    def __init__(self, lab, team, rack, folder):
        """Later releases are put in `folder`, which the daemons' users must be able to enter."""
        self.lab, self.team, self._folder = lab, team, folder
        self._releases, self._runs = {}, 0
        self._witness = lab.folder / "witness"
        self._witness.mkdir(exist_ok=True)
        self._witness.chmod(0o777)
        for name in ("once", "tick"):
            (self._witness / name).write_text("")
            (self._witness / name).chmod(0o666)
        rack.machine = SoakHost
        *hosts, self.client = rack.mesh(
            HOSTS + CLIENT,
            nodes={name: quorum.CONTROL_PLANE | {"ingress": name in INGRESS} for name in HOSTS},
            quorum={"initialPeers": list(HOSTS), "clients": {"nodes": [CLIENT]}},
            firewall=firewall(OPEN_PORT, TOGGLED_PORT),
            retry={"initial": "2s", "max": "10s"},
            keys=QUICK,
            timeout=300,
        )
        self.hosts = {host.name: host for host in hosts}
        self._add_services()
        self._add_job("once", "$RUN $NODEMESH_NODE", env=[{"name": "RUN", "value": "0"}])
        self._add_job("tick", "$(date +%s)", schedule="* * * * *")

    def _add_services(self):
        programs = Path(databases.postgres_program("postgres")).parent
        self.team.add_service(
            "db",
            command=["/bin/sh", "-ec", _POSTGRES, str(programs)],
            volumes=[{"name": "data", "mountPath": "/data"}],
            ports=[{"name": "sql", "port": SQL_PORT}],
            healthCheck={"command": [f"{programs}/pg_isready", "-h127.0.0.1"], **_CHECKS["db"]},
            stop={"signal": "SIGINT"},
            drainTime="1s",
            **on("a"),
        )
        self.team.add_service(
            "journal",
            image=_BUSYBOX,
            command=["sh", "-c", JOURNAL, "/data"],
            volumes=[{"name": "data", "mountPath": "/data"}],
            stop={"gracePeriod": "2s"},
            drainTime="1s",
            rescheduleAfter="20s",
            placement={"nodes": ["b", "c"]},
        )
        self.team.add_service(
            "web",
            image=_BUSYBOX,
            command=["sh", "-c", f"httpd -p {CLOSED_WEB_PORT} -h /tmp\n{WEB}"],
            replicas=2,
            ports=[{"name": "http", "port": WEB_PORT}],
            healthCheck={"httpPath": "/cgi-bin/hello", **_CHECKS["web"]},
            ingress={"hosts": [SITE]},
            drainTime="2s",
            rescheduleAfter="20s",
            placement={"nodes": list(HOSTS)},
        )

    def _add_job(self, name, note, **more):
        spec = {
            "cluster": CLUSTER,
            "image": _BUSYBOX,
            "command": ["sh", "-c", f"echo {note} >> /witness/{name}; sleep 2"],
            "volumes": [{"name": "witness", "mountPath": "/witness", "hostPath": WITNESS}],
            "placement": {"nodes": list(HOSTS)},
        }
        self.team.create("NodeJob", name, spec | more)

    def start_clients(self, seconds):
        """They end by themselves after this time."""
        self._rows = databases.Writer(self.client, "db.svc.mesh.internal", seconds, pause=0.5)
        self._rows.__enter__()
        self._keys = quorum.writer(self.client, seconds)
        self._visitors = [
            Client(self.client, self.hosts[name], SITE, seconds, pause=0.1) for name in INGRESS
        ]

    def order_a_run(self):
        self._runs += 1
        spec = {"env": [{"name": "RUN", "value": str(self._runs)}]}
        self.team.patch("nodejobs", "once", {"spec": spec})

    def upgrade(self, host, code=""):
        """Start the agent from its next release, as on a host with no systemd."""
        if (step := (host.version, code)) not in self._releases:
            number = int(host.version.rpartition(".")[2]) + 1
            folder = self._folder / str(len(self._releases))
            self._releases[step] = LaterRelease(folder, number, code)
        host.stop_agent()
        host.version = self._releases[step].version
        host.software = Software(self._releases[step].python)
        host.start_agent()

    # What the clients were told

    def acknowledged_rows(self):
        return self._rows.acknowledged

    def acknowledged_keys(self):
        return set(re.findall(r"(w/\d+)\n", self._keys.log.read_text()))

    def requests(self):
        return {visitor.ingress.name: visitor.requests() for visitor in self._visitors}

    def serves(self, since):
        """Assert that each ingress node has answered the last 20 requests, all after this time."""
        for name, requests in self.requests().items():
            results = [request.result for request in requests[-20:] if request.start > since]
            assert results == [ANSWER] * 20, f"ingress on {name} answers {set(results)}"

    # What the fleet holds

    def sql(self, statement):
        (instance,) = self.team.get("nodeservices", "db")["status"]["instances"]
        psql = ("timeout", "30", databases.postgres_program("psql"), "-At", "-Upostgres")
        return self.client.run(*psql, "-h", instance["address"], "-c", statement).stdout.split()

    def stored_rows(self):
        return eventually(lambda: [self.sql("select n from rows")])[0]

    def stored_keys(self, member):
        listing = ("get", "w/", "--prefix", "--keys-only")
        return eventually(lambda: quorum.etcdctl(self.client, *listing, at=member)).stdout.split()

    def journals(self):
        copies = (host.state / "volumes/journal/data/journal" for host in self.hosts.values())
        return [file for file in copies if file.exists()]

    def journal_entries(self):
        text = "".join(file.read_text() for file in self.journals())
        return [(name, float(time)) for name, time in re.findall(r"<([\w-]+) ([\d.]+)>", text)]

    def job_starts(self, job):
        *lines, _unfinished = (self._witness / job).read_text().split("\n")
        return [line.split() for line in lines]
