"""The join line, run on a server as a person would paste it."""

import shutil

from nodemesh.lab.containers.engines import REGISTRY
from nodemesh.lab.site import REGISTRY_ADDRESS
from tests.support.team import nodemesh

# Perl is the one interpreter that a bare server has.
_WEB = r"""
use IO::Socket::INET;
$server = IO::Socket::INET->new(LocalPort => 8080, Listen => 16, ReuseAddr => 1);
while ($client = $server->accept) {
    1 while <$client> =~ /\S/;
    print $client "HTTP/1.0 200 OK\r\n\r\nhello"; close $client;
}
"""
PERL_WEB = ["/usr/bin/perl", "-e", _WEB]


def join_line(team, name, *options):
    made = team.cli("token", "create", "--node", name, "--print-command", *options)
    assert made.returncode == 0, made.stderr
    return made.stdout


def upgrade_line(team):
    made = nodemesh("node", "upgrade-command", "--kubeconfig", team.kube.kubeconfig)
    assert made.returncode == 0, made.stderr
    return made.stdout


def paste(server, line, check=True):
    return server.run("bash", stdin=line, check=check)


def trust(server, registry):
    """Let the server pull from the lab's registry."""
    authority = server.root / "etc/containers/certs.d" / REGISTRY
    authority.mkdir(parents=True)
    shutil.copy(registry.etc / "ca.crt", authority)
    server.sh(f"echo {REGISTRY_ADDRESS} {REGISTRY} >> /etc/hosts")


def join(team, server, *options, **spec):
    """Make the server a converged member of the team's cluster."""
    team.add_node(server.name, **spec)
    paste(server, join_line(team, server.name, *options))
    server.mesh_address = team.wait_node(server.name, "Converged", timeout=90)["address"]
    return server
